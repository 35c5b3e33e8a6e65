"""A column of answers with one type, which comes from their schema and their values."""

from array import array
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime
from itertools import islice
from typing import Any, NamedTuple

import narwhals as nw

from forebay.schemas.checking import Json
from forebay.tables.cells import Vector, as_text

Resolve = Callable[[Any], Json]
"""Returns a part of a schema without the reference or the choice of null around it."""

_PLAIN: dict[str, Any] = {"string": nw.String, "integer": nw.Int64, "number": nw.Float64, "boolean": nw.Boolean}
_DEEPEST = 12


class Column(NamedTuple):
    dtype: Any
    """Its type, as Narwhals names it."""
    values: list[Any]
    """Its values in that type. Those of several kinds are JSON text."""


def compact(value: Any) -> Any:
    """Return a vector as an array, which takes an eighth of the memory of a list."""
    return array("f", value) if isinstance(value, Vector) else value


def typed(values: list[Any], shape: Any, resolve: Resolve, *, keeps_objects: bool, depth: int = 0) -> Column:
    """Return the values as a column. With `keeps_objects`, those of several kinds stay as they are."""
    shape = resolve(shape)
    kinds, declared = set(map(type, values)) - {type(None)}, _declared_in(shape)

    def inner(parts: list[Any], part_shape: Any) -> Column:
        return typed(parts, part_shape, resolve, keeps_objects=keeps_objects, depth=depth + 1)

    def is_all(kind: type, name: str) -> bool:
        return depth < _DEEPEST and (kinds == {kind} if kinds else declared == name)

    if is_all(array, "vector"):
        return Column(nw.List(nw.Float32), values)
    if is_all(list, "array"):
        # With several samples, a list stands where the schema has one value.
        items = inner(
            [item for each in values for item in each or ()], shape.get("items") if declared == "array" else shape
        )
        rest = iter(items.values)
        return Column(
            nw.List(items.dtype), [None if each is None else list(islice(rest, len(each))) for each in values]
        )
    known = shape.get("properties") or {}
    if is_all(dict, "object") and known and all(each.keys() <= known.keys() for each in values if each):
        fields = {name: inner([each.get(name) if each else None for each in values], known[name]) for name in known}
        rows = (
            dict(zip(fields, row, strict=True)) for row in zip(*(each.values for each in fields.values()), strict=True)
        )
        dtype = nw.Struct({name: each.dtype for name, each in fields.items()})
        return Column(dtype, [None if each is None else row for each, row in zip(values, rows, strict=True)])
    if column := _plain(values, kinds, declared, shape.get("format")):
        return column
    if keeps_objects:
        return Column(nw.Object, values)
    return Column(nw.String, [None if each is None else _utf8(as_text(each)) for each in values])


def _declared_in(shape: Json) -> str | None:
    given = shape.get("type")
    names = set(given if isinstance(given, list) else [given]) - {"null", None}
    return "number" if names == {"number", "integer"} else names.pop() if len(names) == 1 else None


def _plain(values: list[Any], kinds: set[type], declared: str | None, text_format: Any) -> Column | None:
    if kinds <= {str} and text_format in ("date", "date-time") and (moments := _moments(values, text_format)):
        return moments
    if not kinds:
        return Column(_PLAIN.get(declared or "", nw.String), values)
    if kinds == {str}:
        return Column(nw.String, [each and _utf8(each) for each in values])
    if kinds == {bool}:
        return Column(nw.Boolean, values)
    if not kinds <= {int, float}:
        return None
    numbers = [each for each in values if each is not None]
    if declared == "integer" or (declared != "number" and kinds == {int}):
        fit = all(-(2**63) <= each < 2**63 and each == int(each) for each in numbers)
        return Column(nw.Int64, [None if each is None else int(each) for each in values]) if fit else None
    fit = all(isinstance(each, float) or abs(each) <= 2**53 for each in numbers)
    return Column(nw.Float64, [None if each is None else float(each) for each in values]) if fit else None


def _moments(texts: list[Any], text_format: str) -> Column | None:
    with suppress(ValueError, OverflowError):
        if text_format == "date":
            return Column(nw.Date, [None if each is None else date.fromisoformat(each) for each in texts])
        moments = [None if each is None else datetime.fromisoformat(each) for each in texts]
        if {each.tzinfo is None for each in moments if each} == {True}:
            return Column(nw.Datetime("us"), moments)
        if all(each.tzinfo for each in moments if each):
            return Column(nw.Datetime("us", "UTC"), [each and each.astimezone(UTC) for each in moments])
    return None


def _utf8(text: str) -> str:
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
