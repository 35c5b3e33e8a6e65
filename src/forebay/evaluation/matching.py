"""Pairing each known value of a document with the one that was extracted."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from decimal import Decimal
from itertools import zip_longest
from typing import Any, NamedTuple

from forebay.evaluation import values
from forebay.strict_json import ExactNumber
from forebay.tables.cells import Typed, as_text
from forebay.tables.records import value_of

_COMMON = 50
"""A value that more items share than this is not used to pair them. It says little, and would be quadratic."""


class Pair(NamedTuple):
    field: str
    """The field's path, such as `total` or `items[].amount`."""
    expected: Any
    got: Any
    """This or the expected value is None if that side has none."""
    item: int = 0
    """Which item of the outermost list was extracted."""


def pairs(expected: Any, got: Any, field: str = "", item: int | None = None) -> Iterator[Pair]:
    """Pair the values of one document. Only the fields that `expected` has are scored."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            yield from pairs(value, _part(got, key), f"{field}.{key}" if field else key, item)
    elif isinstance(expected, str) and expected.strip() and isinstance(got, list):
        yield from _of_lists(_items_in(expected, got), got, field, item)
    elif isinstance(expected, list) or (_or_none(expected) is None and isinstance(got, list)):
        yield from _of_lists(_listed(expected), _listed(got), field, item)
    elif _or_none(expected) is None and isinstance(got, dict):
        yield from pairs(dict.fromkeys(got), got, field, item)
    else:
        yield Pair(field, _scalar(expected), _scalar(got), item or 0)


def _of_lists(expected: list[Any], got: list[Any], field: str, item: int | None) -> Iterator[Pair]:
    """Pair the items of two lists by their content, so that one missed item does not make all after it wrong."""
    holders: defaultdict[Any, list[int]] = defaultdict(list)
    for index, each in enumerate(got):
        for mark in _marks(each):
            holders[mark].append(index)
    likeness = []
    for wanted, each in enumerate(expected):
        shared = Counter(index for mark in _marks(each) if len(holders[mark]) <= _COMMON for index in holders[mark])
        likeness += [(-count, abs(wanted - index), wanted, index) for index, count in shared.items()]
    partner: dict[int, int] = {}
    free = dict.fromkeys(range(len(got)))
    for *_, wanted, index in sorted(likeness):
        if wanted not in partner and index in free:
            partner[wanted] = index
            del free[index]
    left = zip_longest((wanted for wanted in range(len(expected)) if wanted not in partner), free)
    blank = dict.fromkeys(key for each in expected if isinstance(each, dict) for key in each) or None
    for one, other in [*sorted(partner.items()), *left]:
        found = None if other is None else got[other]
        yield from pairs(blank if one is None else expected[one], found, f"{field}[]", other if item is None else item)


def _marks(value: Any, field: str = "") -> set[Any]:
    if isinstance(value, dict):
        return {mark for key, part in value.items() for mark in _marks(part, f"{field}.{key.casefold()}")}
    if isinstance(value, list):
        return {mark for part in value for mark in _marks(part, field)}
    if (value := _scalar(value)) is None:
        return set()
    # Any reading will do for pairing.
    meanings = {*values.amounts_in(value).values(), *values.dates_in(value).values()} or {values.plain(value)}
    return {(field, meaning) for meaning in meanings}


def _part(value: Any, key: str) -> Any:
    """Return a field of an object. A table has a column `address.city` where a record nests its objects."""
    if not isinstance(value, dict):
        return None
    outer, dot, inner = key.partition(".")
    found = value_of(value, key)
    return _part(value_of(value, outer), inner) if found is None and dot else found


def _items_in(cell: str, got: list[Any]) -> list[str]:
    """Return the items of a list that a person has typed into one cell."""
    if values.plain(cell) in map(values.plain, got):
        return [cell]
    return [part for part in re.split(r"[;\n]" if re.search(r"[;\n]", cell) else ",", cell) if part.strip()]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if _or_none(value) is None else [value]


def _or_none(value: Any) -> Any:
    return None if isinstance(value, str) and not value.strip() else value


def _scalar(value: Any) -> Any:
    """Return a cell's value. A sheet's number is a number in any locale, and keeps its text for a text field."""
    if isinstance(value, Typed) and isinstance(value.value, Decimal) and not value.endswith("%"):
        return ExactNumber(str(value))
    return as_text(value) if isinstance(value, list | dict) else _or_none(value)
