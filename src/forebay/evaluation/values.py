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
    "february februar février fevrier febrero febbraio",
    "march märz maerz mars marzo mrz",
    "april avril abril aprile",
    "may mai mayo maggio",
    "june juni juin junio giugno",
    "july juli juillet julio luglio",
    "august août aout agosto",
    "september septembre septiembre settembre",
    "october oktober octobre octubre ottobre",
    "november novembre noviembre",
    "december dezember décembre decembre diciembre dicembre",
)
_CODES = "usd eur gbp chf jpy cny aud cad nzd inr sek nok dkk pln czk huf ron try brl mxn zar sgd hkd krw aed sar ils"
_CURRENCIES = {code: code for code in _CODES.split()} | {
    **dict.fromkeys(["$", "dollar", "dollars"], "usd aud cad nzd sgd hkd mxn"),
    **dict.fromkeys(["€", "euro", "euros"], "eur"),
    **dict.fromkeys(["₹", "rs", "rs."], "inr"),
    **dict.fromkeys(["kr", "kr."], "sek nok dkk"),
    "£": "gbp",
    "¥": "jpy cny",
    "fr.": "chf",
    "zł": "pln",
    "kč": "czk",
    "₩": "krw",
    "r$": "brl",
    "us$": "usd",
    "a$": "aud",
    "au$": "aud",
    "c$": "cad",
    "ca$": "cad",
    "nz$": "nzd",
    "hk$": "hkd",
    "s$": "sgd",
}
"""Each sign, and the codes that it may stand for."""
_CURRENCY = re.compile("|".join(map(re.escape, sorted(_CURRENCIES, key=len, reverse=True))))
_NEGATIVE = re.compile(r"\((.*)\)|-(.*)|(.*\d) ?-")
_NUMBER = r"(0|[1-9]\d*|[1-9]\d{0,2}(?:[GROUP]\d{2,3})*[GROUP]\d{3})?(?:[POINT](\d+|-))?"
_NUMBERS = {
    has_comma: re.compile(_NUMBER.replace("POINT", point).replace("GROUP", f"{group} '\u2019"))
    for has_comma, point, group in ((False, ".", ","), (True, ",", "."))
}
_WEEKDAY = re.compile(r"^((mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?\b|[^\W\d]+,)")
_MIDNIGHT = re.compile(r"[t ](0?0:00(:00(\.0+)?)?(z|\+00:?00)?|12:00(:00)? ?am)$")
_FILLERS = re.compile(r"(?<=\d)((st|nd|rd|th|er|o)\b|°)|\b(of|de)\b")
_COMPACT_DATE = re.compile(r"((?:19|20)\d\d)(\d\d)(\d\d)")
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
        commas = (False, True) if self.decimal_comma is None else [self.decimal_comma]
        return [_meaning(value, day_first, has_comma) for day_first in orders for has_comma in commas]

    def _verdicts(self, one: Any, other: Any) -> list[bool]:
        currencies = _currencies(one), _currencies(other)
        if all(currencies) and currencies[0].isdisjoint(currencies[1]):
            return [False]
        return [a == b for a, b in zip(self.meanings(one), self.meanings(other), strict=True)]


@lru_cache(maxsize=2**14, typed=True)
def _meaning(value: Any, day_first: bool, has_comma: bool) -> Any:
    """Where the way asked for makes no sense of a text, the other way is taken."""
    if isinstance(value, float) and not value.is_integer():
        # The digits after these are the error of a sum.
        return Decimal(f"{value:.15g}")
    text = _plain(int(value) if isinstance(value, float) else value)
    if len(text) > _LONGEST:
        return text
    readings = (
        _date(text, day_first),
        _date(text, not day_first),
        _amount(text, has_comma),
        _amount(text, not has_comma),
    )
    return next((reading for reading in readings if reading is not None), _TRUTHS.get(text, text))


def _plain(value: Any) -> str:
    return " ".join(re.sub("[\u2212\u2013]", "-", unicodedata.normalize("NFKC", str(value))).casefold().split())


def _currencies(value: Any) -> set[str]:
    """Those that an amount may be in. Empty if it does not say."""
    text = _plain(value)
    if len(text) > _LONGEST or all(_amount(text, has_comma) is None for has_comma in (False, True)):
        return set()
    signs = [set(_CURRENCIES[sign].split()) for sign in _CURRENCY.findall(text)]
    return min(signs, key=len, default=set())


def _amount(text: str, has_comma: bool) -> Decimal | None:
    """A leading zero makes it an id, and 007 is not 7."""
    text = _CURRENCY.sub("", text, 2).strip()
    negative = _NEGATIVE.fullmatch(text)
    unsigned = "".join(negative.groups("")) if negative else text.removeprefix("+")
    number = _NUMBERS[has_comma].fullmatch(unsigned.strip())
    if not (number and any(char.isdigit() for char in text)):
        return None
    digits = re.sub(r"\D", "", number[1] or "0") + "." + (number[2] or "0").replace("-", "0")
    return Decimal(f"-{digits}" if negative else digits)


def _date(text: str, day_first: bool) -> date | None:
    if compact := _COMPACT_DATE.fullmatch(text):
        text = "-".join(compact.groups())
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
