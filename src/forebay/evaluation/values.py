"""Whether two values say the same. `4 March 2024` is `2024-03-04`, and `1.234,50 €` is `1234.5`."""

import re
import unicodedata
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import lru_cache
from typing import Any

_MONTHS = (
    "january januar janvier enero gennaio",
    "february februar février febrero febbraio",
    "march märz mars marzo mrz",
    "april avril abril aprile",
    "may mai mayo maggio",
    "june juni juin junio giugno",
    "july juli juillet julio luglio",
    "august août agosto",
    "september septembre septiembre settembre",
    "october oktober octobre octubre ottobre",
    "november novembre noviembre",
    "december dezember décembre diciembre dicembre",
)
_CODES = "usd eur gbp chf jpy cny aud cad nzd inr sek nok dkk pln czk brl mxn zar sgd hkd krw"
_SIGNS = {"$": "usd aud cad nzd sgd hkd mxn", "€": "eur", "£": "gbp", "¥": "jpy cny", "₹": "inr", "kr": "sek nok dkk"}
_CURRENCIES = {code: code for code in _CODES.split()} | _SIGNS | {"us$": "usd", "a$": "aud", "c$": "cad", "r$": "brl"}
_CURRENCY = re.compile("|".join(map(re.escape, sorted(_CURRENCIES, key=len, reverse=True))))
_NUMBERS = {
    point: re.compile(
        rf"(0|[1-9]\d*|[1-9]\d{{0,2}}(?:[{group} '\u2019]\d{{2,3}})*[{group} '\u2019]\d{{3}})?(?:[{point}](\d+|-))?"
    )
    for point, group in (".,", ",.")
}
_WEEKDAY = re.compile(r"^(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?\b")
_MIDNIGHT = re.compile(r"[t ]00:00(:00(\.0+)?)?(z|\+00:?00)?$")
_FILLERS = re.compile(r"(?<=\d)(st|nd|rd|th|er)\b|\b(of|de)\b")
_TRUTHS = {"yes": "true", "no": "false"}
_LONGEST = 48
"""No date or amount is longer."""


@dataclass(frozen=True)
class Conventions:
    """What settles `03/04/2024` and `1,234`. Where one is None, a value is right if either reading makes it so."""

    day_first: bool | None = None
    decimal_comma: bool | None = None

    def same(self, one: Any, other: Any) -> bool:
        return any(self._verdicts(one, other))

    def is_doubtful(self, one: Any, other: Any) -> bool:
        return len(set(self._verdicts(one, other))) > 1

    def meanings(self, value: Any) -> list[Any]:
        """One for each way of reading. Values that are the same have one in common, at the same position."""
        orders = (True, False) if self.day_first is None else [self.day_first]
        points = ".," if self.decimal_comma is None else ",."[not self.decimal_comma]
        return [_meaning(value, day_first, point) for day_first in orders for point in points]

    def _verdicts(self, one: Any, other: Any) -> list[bool]:
        currencies = _currencies(one), _currencies(other)
        if all(currencies) and currencies[0].isdisjoint(currencies[1]):
            return [False]
        return [a == b for a, b in zip(self.meanings(one), self.meanings(other), strict=True)]


@lru_cache(maxsize=2**14, typed=True)
def _meaning(value: Any, day_first: bool, point: str) -> Any:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return Decimal(str(value))
    text = _plain(value)
    if len(text) <= _LONGEST:
        for read in (
            _date(text, day_first),
            _date(text, not day_first),
            _amount(text, point),
            _amount(text, ".,"[point == "."]),
        ):
            if read is not None:
                return read
    return _TRUTHS.get(text, text)


def _plain(value: Any) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(value)).casefold().replace("\u2212", "-").split())


def _currencies(value: Any) -> set[str]:
    text = _plain(value)
    found = (
        _CURRENCY.search(text)
        if len(text) <= _LONGEST and any(_amount(text, point) is not None for point in ".,")
        else None
    )
    return set(_CURRENCIES[found[0]].split()) if found else set()


def _amount(text: str, point: str) -> Decimal | None:
    """A leading zero makes it an id, and 007 is not 7."""
    text = _CURRENCY.sub("", text, 1).strip()
    signed = re.fullmatch(r"\((.*)\)|-(.*)|(.*\d) ?-|\+?(.*)", text)
    number = signed and _NUMBERS[point].fullmatch(signed[signed.lastindex or 0].strip())
    if not (signed and number and any(char.isdigit() for char in text)):
        return None
    digits = re.sub(r"\D", "", number[1] or "0") + "." + (number[2] or "0").replace("-", "0")
    return Decimal(digits if signed.lastindex == 4 else f"-{digits}")


def _date(text: str, day_first: bool) -> date | None:
    text = _FILLERS.sub("", _WEEKDAY.sub("", _MIDNIGHT.sub("", text)))
    if re.search(r"[^\w\s,./-]", text):
        return None
    parts = re.findall(r"\d+|[^\W\d年月日]+", text)
    numbers = [part for part in parts if part.isdecimal()]
    if len(parts) != 3 or len(numbers) < 2:
        return None
    if len(numbers) == 2:
        month = str(_month(next(part for part in parts if not part.isdecimal())))
        year, day = numbers if len(numbers[0]) == 4 else reversed(numbers)
    elif len(numbers[0]) == 4:
        year, month, day = numbers
    else:
        day, month, year = numbers if day_first else (numbers[1], numbers[0], numbers[2])
    if len(year) not in (2, 4) or len(month) > 2 or len(day) > 2:
        return None
    century = 0 if len(year) == 4 else 2000 if int(year) < 70 else 1900
    try:
        return date(century + int(year), int(month), int(day))
    except ValueError:
        return None


def _month(word: str) -> int:
    """0 if it names none."""
    named = (any(name.startswith(word) for name in names.split()) for names in _MONTHS)
    return next((number for number, is_it in enumerate(named, 1) if is_it and len(word) >= 3), 0)
