"""Writing Parquet, with each column in the narrowest type that holds all of its values unchanged."""

import math
from collections.abc import Callable, Iterator, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from forebay.strict_json import ExactNumber
from forebay.tables.cells import Typed, Vector, as_json, as_text, cell_of

_GROUP_ROWS = 4096
_GROUP_SIZE = 2**23
_DEEPEST = 12
_MOST_FIELDS = 256
"""Objects with more keys than this among them are maps. As a struct they would be nearly all nulls."""
_MOST_DIGITS = 38
_LONG_INTEGERS = (pyarrow.int64().id, pyarrow.uint64().id)
_PLAIN_TYPES = {
    Vector: pyarrow.list_(pyarrow.float32()),
    bool: pyarrow.bool_(),
    date: pyarrow.date32(),
    datetime: pyarrow.timestamp("us"),
    time: pyarrow.time64("us"),
    timedelta: pyarrow.duration("us"),
}


def write_parquet(
    file: IO[bytes], columns: Sequence[str], rows: Callable[[], Iterator[Sequence[Any]]], metadata: dict[bytes, bytes]
) -> None:
    """Write the rows, which are read twice: first for the columns' types. An Arrow cell is stored as it is."""
    shapes = [_Shape() for _ in columns]
    for row in rows():
        for shape, value in zip(shapes, row, strict=True):
            shape.add(value)
    types = [(_utf8(name), shape.settle()) for name, shape in zip(columns, shapes, strict=True)]
    schema = pyarrow.schema(types, metadata or None)
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for group in _groups(rows()):
            arrays = [shape.array(values) for shape, values in zip(shapes, zip(*group, strict=True), strict=True)]
            writer.write_table(pyarrow.table(arrays, schema=schema))


class _Shape:
    """Learns the type of a column, or of a part of one. Values of several kinds become text."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._kinds: set[Any] = set()
        self._numbers = _Numbers()
        self._item: _Shape | None = None
        self._fields: dict[str, _Shape] = {}
        self._stored_types: dict[Any, None] = {}
        self._last_stored: Any = None
        self._type: Any = None
        self._kind: Any = str

    def add(self, cell: Any) -> None:
        value = cell.value if isinstance(cell, Typed) else cell
        if value is None:
            return
        if isinstance(value, pyarrow.Array):
            self._kinds.add(pyarrow.Array)
            if not (self._last_stored and value.type.equals(self._last_stored)):
                self._last_stored = value.type
                self._stored_types[value.type] = None
            self._numbers.add_stored(value)
        elif isinstance(value, int | float | Decimal) and not isinstance(value, bool):
            self._kinds.add(float)
            self._numbers.add(value)
        else:
            self._kinds.add(type(value) if self._depth < _DEEPEST else str)
            if str not in self._kinds:
                self._add_parts(value)

    def _add_parts(self, value: Any) -> None:
        if isinstance(value, list) and not isinstance(value, Vector):
            item = self._item = self._item or _Shape(self._depth + 1)
            # One of a vector's numbers says as much as all of them.
            for each in value[:1] if set(map(type, value)) == {float} else value:
                item.add(each)
        elif isinstance(value, dict):
            for name, each in value.items():
                (self._fields.get(name) or self._fields.setdefault(name, _Shape(self._depth + 1))).add(each)
            if len(self._fields) > _MOST_FIELDS:
                self._kinds.add(str)

    def settle(self) -> Any:
        """Return the Arrow type, once all values have been added."""
        kinds = self._kinds - {date} if datetime in self._kinds else self._kinds
        kind = next(iter(kinds)) if len(kinds) == 1 else str
        if kind is float:
            self._type = self._numbers.type()
        elif kind is list and self._item:
            self._type = pyarrow.list_(self._item.settle())
        elif kind is dict and self._fields and all(name == _utf8(name) for name in self._fields):
            self._type = pyarrow.struct([(name, part.settle()) for name, part in self._fields.items()])
        elif kind is pyarrow.Array:
            self._type = _unified(list(self._stored_types), fit_floats=self._numbers.fit_floats)
        else:
            self._type = _PLAIN_TYPES.get(kind)
        self._kind, self._type = (str, pyarrow.string()) if self._type is None else (kind, self._type)
        return self._type

    def array(self, cells: Sequence[Any]) -> Any:
        if self._kind is pyarrow.Array:
            stored = (pyarrow.nulls(1, self._type) if cell is None else cell for cell in cells)
            if len(self._stored_types) > 1:
                stored = (cell.cast(self._type, safe=False) for cell in stored)
            return pyarrow.concat_arrays(list(stored))
        return pyarrow.array([self._fitted(cell) for cell in cells], self._type)

    def _fitted(self, cell: Any) -> Any:
        if isinstance(cell, pyarrow.Array):
            cell = cell_of(cell[0].as_py())
        if cell is None or self._kind is str:
            return None if cell is None else _utf8(as_json(cell) if isinstance(cell, list | dict) else cell)
        value = cell.value if isinstance(cell, Typed) else cell
        if self._kind is list and self._item:
            is_vector = self._item._type == pyarrow.float64() and set(map(type, value)) == {float}
            return value if is_vector else [self._item._fitted(each) for each in value]
        if self._kind is dict:
            return {name: self._fields[name]._fitted(each) for name, each in value.items()}
        if self._kind is float and self._type != pyarrow.int64():
            return float(value) if self._type == pyarrow.float64() else Decimal(str(value))
        return datetime.combine(value, time()) if self._kind is datetime and type(value) is date else value


class _Numbers:
    def __init__(self) -> None:
        self._are_whole = self.fit_floats = True
        self._has_floats = self._has_zeros_to_keep = False
        self._whole_digits = 1
        self._scales: set[int] = set()

    def add(self, value: int | float | Decimal) -> None:
        self._are_whole &= isinstance(value, int) and -(2**63) <= value < 2**63
        if type(value) is float or (isinstance(value, ExactNumber) and not math.isfinite(value)):
            self._has_floats = True
            self.fit_floats &= type(value) is float
            return
        exact = Decimal(str(value))
        scale = max(-int(exact.as_tuple().exponent), 0)
        self._scales.add(min(scale, _MOST_DIGITS + 1))
        self._whole_digits = max(self._whole_digits, exact.adjusted() + 1)
        self.fit_floats &= Decimal(repr(float(exact))) == exact
        self._has_zeros_to_keep |= scale > 1 and exact.as_tuple().digits[-1] == 0

    def add_stored(self, cell: Any) -> None:
        """Note an Arrow cell, since another shard may have its column as floats."""
        if cell.type.id in _LONG_INTEGERS and abs(cell[0].as_py() or 0) > 2**53:
            self.fit_floats = False

    def type(self) -> Any:
        """Return the type that holds all the values, or None if only text does."""
        if self._are_whole:
            return pyarrow.int64()
        scale = max(self._scales, default=0)
        fit_decimals = not self._has_floats and self._whole_digits + scale <= _MOST_DIGITS
        # Prices such as 19.90 and 7.25 keep their digits only as decimals.
        if fit_decimals and (not self.fit_floats or (self._has_zeros_to_keep and len(self._scales) == 1)):
            return pyarrow.decimal128(_MOST_DIGITS, scale)
        return pyarrow.float64() if self.fit_floats else None


def _unified(types: list[Any], *, fit_floats: bool) -> Any:
    """Return the type that holds the values of shards that have a column in these types, or None if only text does."""
    schemas = [pyarrow.schema([("column", each)]) for each in types]
    try:
        unified = pyarrow.unify_schemas(schemas, promote_options="permissive")[0].type
        for each in types:
            pyarrow.nulls(1, each).cast(unified)
    except pyarrow.ArrowException:
        return None
    is_unsigned = pyarrow.uint64() in types and len(types) > 1
    return None if not fit_floats and (is_unsigned or pyarrow.types.is_floating(unified)) else unified


def _utf8(value: Any) -> str:
    return as_text(value).encode(errors="backslashreplace").decode()


def _groups(rows: Iterator[Sequence[Any]]) -> Iterator[list[Sequence[Any]]]:
    group: list[Sequence[Any]] = []
    size = 0
    for row in rows:
        group.append(row)
        size += sum(map(_size_of, row))
        if len(group) == _GROUP_ROWS or size > _GROUP_SIZE:
            yield group
            group, size = [], 0
    if group:
        yield group


def _size_of(value: Any) -> int:
    """Return roughly how many bytes of memory a value takes."""
    if isinstance(value, list) and value and isinstance(value[0], float):
        return 32 * len(value)
    if isinstance(value, list | dict):
        return sum(map(_size_of, value.values() if isinstance(value, dict) else value))
    return 32 + (len(value) if isinstance(value, str) else value.nbytes if isinstance(value, pyarrow.Array) else 0)
