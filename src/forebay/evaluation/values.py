"""Reading dates and amounts as people write them. `4 March 2024` is `2024-03-04`, and `1.234,50 €` is `1234.5`."""

import re
import unicodedata
from datetime import date, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any, cast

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
_DAY_NUMBER = re.compile(r"([1-7]\d{4})([.,]0+)?")
_DAY_ZERO = date(1899, 12, 30)
"""The day from which spreadsheets count."""
_DOTTED = re.compile(r"\d\d?\. ?\d\d?\.")
_SCIENTIFIC = re.compile(r"-?\d([.,]\d+)?e[-+]\d{1,3}")
_TRUTHS = dict.fromkeys(
    ["true", "yes", "y", "1", "wahr", "vrai", "verdadero", "vero", "ja", "oui"], True
) | dict.fromkeys(["false", "no", "n", "0", "falsch", "faux", "falso", "nein", "non"], False)
_LONGEST = 48
"""No date or amount is longer than this."""


@lru_cache(maxsize=2**14, typed=True)
def amounts_in(value: Any) -> dict[bool, Decimal]:
    """Return the amount by whether the decimal mark is a comma, for each way in which the value can be read."""
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        # The digits after these are the error of a sum.
        return dict.fromkeys((False, True), Decimal(f"{value:.15g}" if isinstance(value, float) else value))
    text = plain(value).removesuffix("%")
    if _SCIENTIFIC.fullmatch(text):
        return dict.fromkeys((False, True), Decimal(text.replace(",", ".")))
    readings = {has_comma: _amount(text, has_comma) for has_comma in (False, True) if len(text) <= _LONGEST}
    return {way: amount for way, amount in readings.items() if amount is not None}


def dates_in(value: Any) -> dict[bool, date]:
    """Return the date by whether the day comes first, for each way in which the value can be read."""
    return _dates_in(plain(value))


@lru_cache(maxsize=2**14)
def _dates_in(text: str) -> dict[bool, date]:
    if serial := _DAY_NUMBER.fullmatch(text):
        return dict.fromkeys((False, True), _DAY_ZERO + timedelta(int(serial[1])))
    readings = {day_first: _date(text, day_first) for day_first in (False, True) if len(text) <= _LONGEST}
    if readings.get(True) and _DOTTED.match(text):
        # No country writes the month first with dots.
        return dict.fromkeys((False, True), cast(date, readings[True]))
    return {way: day for way, day in readings.items() if day is not None}


def truth_in(value: Any) -> bool | None:
    return _TRUTHS.get(plain(value))


def is_rounded_id(value: Any) -> bool:
    """Return whether it is a long number as a spreadsheet shortens one, such as 1.23457E+15."""
    return bool(_SCIENTIFIC.fullmatch(text := plain(value))) and "e+" in text


def is_plainly_a_date(text: str) -> bool:
    """Return whether no identifier would look like it: it has a month's name or a whole year, among separators."""
    return bool(dates_in(text)) and bool(re.search(r"[^\W\d]{3}|\d{4}\D|\D\d{4}", text))


def are_plainly_amounts(texts: list[str]) -> bool:
    """Return whether no identifiers would look like these: most have a currency, or one has thousands and decimals."""
    amounts = [text for text in texts if amounts_in(text)]
    # RS100 is an id, though Rs stands for rupees.
    priced = sum(bool(currencies_of(text)) and not text.isalnum() for text in amounts)
    return 2 * priced > len(texts) or (
        2 * len(amounts) > len(texts) and any({",", "."} <= set(text) for text in amounts)
    )


def plain(value: Any) -> str:
    """Return the value as text, without case or extra spaces."""
    value = int(value) if type(value) is float and value.is_integer() else value
    return " ".join(re.sub("[\u2212\u2013]", "-", unicodedata.normalize("NFKC", str(value))).casefold().split())


def currencies_of(value: Any) -> set[str]:
    """Return the currencies that an amount may be in. The set is empty if it does not say."""
    text = plain(value)
    if len(text) > _LONGEST or all(_amount(text, has_comma) is None for has_comma in (False, True)):
        return set()
    signs = [set(_CURRENCIES[sign].split()) for sign in _CURRENCY.findall(text)]
    return min(signs, key=len, default=set())


def _amount(text: str, has_comma: bool) -> Decimal | None:
    """Return the amount in a text. A leading zero makes it an id instead, since 007 is not 7."""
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
    """Return the number of the month that a word names, or 0."""
    named = (any(name.startswith(word) for name in names.split()) for names in _MONTHS)
    return next((number for number, is_it in enumerate(named, 1) if is_it and len(word) >= 3), 0)
