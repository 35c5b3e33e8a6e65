"""Pairing each known value of a document with the one that was extracted."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

from forebay.evaluation.values import Conventions
from forebay.tables.records import value_of

_COMMON = 50
"""A value that more items share says little about which one is meant, and comparing them all would be quadratic."""


class Pair(NamedTuple):
    field: str
    """Such as `total`, or `items[].amount`."""
    expected: Any
    got: Any
    """Either is None if there is none."""
    item: int = 0
    """Which item of the outermost list was extracted."""


def pairs(
    expected: Any, got: Any, conventions: Conventions, field: str = "", item: int | None = None
) -> Iterator[Pair]:
    """Only the fields that `expected` has are scored."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            yield from pairs(value, _part(got, key), conventions, f"{field}.{key}" if field else key, item)
    elif isinstance(expected, list) or (_or_none(expected) is None and isinstance(got, list)):
        yield from _of_lists(_listed(expected), _listed(got), conventions, field, item)
    elif _or_none(expected) is None and isinstance(got, dict):
        yield from pairs(dict.fromkeys(got), got, conventions, field, item)
    else:
        yield Pair(field, _or_none(expected), _or_none(got), item or 0)


def _of_lists(
    expected: list[Any], got: list[Any], conventions: Conventions, field: str, item: int | None
) -> Iterator[Pair]:
    """Items are paired by what they hold, so that one that is missed does not make all after it wrong."""
    holders: defaultdict[Any, list[int]] = defaultdict(list)
    for index, each in enumerate(got):
        for mark in _marks(each, conventions):
            holders[mark].append(index)
    likeness = []
    for wanted, each in enumerate(expected):
        shared = Counter(
            index for mark in _marks(each, conventions) if len(holders[mark]) <= _COMMON for index in holders[mark]
        )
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
        yield from pairs(
            blank if one is None else expected[one], found, conventions, f"{field}[]", other if item is None else item
        )


def _marks(value: Any, conventions: Conventions, field: str = "") -> set[Any]:
    if isinstance(value, dict):
        return {mark for key, part in value.items() for mark in _marks(part, conventions, f"{field}.{key.casefold()}")}
    if isinstance(value, list):
        return {mark for part in value for mark in _marks(part, conventions, field)}
    return set() if _or_none(value) is None else {(field, meaning) for meaning in conventions.meanings(value)}


def _part(value: Any, key: str) -> Any:
    """A table has `address.city` where a record has one object in another."""
    if not isinstance(value, dict):
        return None
    outer, dot, inner = key.partition(".")
    found = value_of(value, key)
    return _part(value_of(value, outer), inner) if found is None and dot else found


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if _or_none(value) is None else [value]


def _or_none(value: Any) -> Any:
    return None if isinstance(value, str) and not value.strip() else value
