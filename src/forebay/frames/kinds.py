"""The kinds of table that `forebay.run` takes. None of their libraries is imported unless the caller has done so."""

import struct
import sys
from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import narwhals as nw

from forebay.errors import InputError
from forebay.frames.column import Column

ROWS_A_READ = 256
_ROWS_A_WRITE = 4096
_ADVICE = {
    "LazyFrame": "Call its collect() first",
    "Series": "Call its to_frame() first",
    "DatasetDict": 'Pass one split, as in dataset["train"]',
    "IterableDataset": "Load it without streaming, or pass the URL of its files",
    "dict": "Make a DataFrame of it, or for one row put it in a list",
}
_NULLABLE = {nw.Int64: "Int64", nw.Boolean: "boolean", nw.Float64: "float64"}


class Frame(ABC):
    columns: list[str]
    size: int
    keeps_objects = False
    """Whether a column can hold values of several kinds."""
    index_names: Sequence[str] = ()
    """Names that a template can read as it does columns."""

    @staticmethod
    def of(table: Any) -> "Frame":
        if isinstance(table, list | tuple):
            return _Dicts(table)
        if isinstance(table, getattr(sys.modules.get("datasets"), "Dataset", ())):
            return _Dataset(table)
        if nw.dependencies.is_pandas_like_dataframe(table):
            return _Pandas(table)
        kind = type(table).__name__
        if nw.dependencies.is_pyarrow_table(table):
            _check_names(table.column_names)
            return _Arrow(nw.from_native(table, eager_only=True))
        if isinstance(frame := nw.from_native(table, pass_through=True), nw.DataFrame):
            return _Columnar(frame)
        takes = "a pandas or Polars DataFrame, an Arrow table, a Hugging Face dataset, a list of dicts or a path"
        raise InputError(f"forebay.run takes {takes}, and no {kind}. {_ADVICE.get(kind, 'Make one of those of it')}.")

    @abstractmethod
    def rows(self, names: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Yield those columns of each row as Python's values, with None for a null."""

    def originals(self) -> Iterator[dict[str, Any]]:
        """Yield the rows as a user's function gets them."""
        return self.rows([*self.index_names, *self.columns])

    def arrow(self, name: str) -> Any:
        """Return a column as Arrow has it, or None if Arrow has no type for it."""
        return None

    @abstractmethod
    def extended(self, positions: Sequence[int], kept: Mapping[str, str], added: Mapping[str, Column]) -> Any:
        """Return a new table of this kind with those rows, the kept columns under their new names, and more."""


class _Dicts(Frame):
    keeps_objects = True

    def __init__(self, rows: Sequence[Any]) -> None:
        for number, row in enumerate(rows, 1):
            if not isinstance(row, Mapping):
                raise InputError(f"Row {number} of the list is a {type(row).__name__}, and has to be a dict")
        self._rows, self.size = rows, len(rows)
        self._keys = {str(key): key for row in rows for key in row}
        self.columns = list(self._keys)

    def rows(self, names: Sequence[str]) -> Iterator[dict[str, Any]]:
        return ({name: row[self._keys[name]] for name in names if self._keys[name] in row} for row in self._rows)

    def originals(self) -> Iterator[dict[str, Any]]:
        return map(dict, self._rows)

    def extended(self, positions: Sequence[int], kept: Mapping[str, str], added: Mapping[str, Column]) -> Any:
        keys = {self._keys[old]: self._keys[old] if old == new else new for old, new in kept.items()}
        return [
            {keys[key]: value for key, value in self._rows[position].items() if key in keys}
            | {name: _listed(column.values[number]) for name, column in added.items()}
            for number, position in enumerate(positions)
        ]


class _Columnar(Frame):
    def __init__(self, frame: nw.DataFrame[Any]) -> None:
        self._frame, self.columns, self.size = frame, frame.columns, len(frame)

    def rows(self, names: Sequence[str]) -> Iterator[dict[str, Any]]:
        for start in range(0, self.size, ROWS_A_READ):
            stop = min(start + ROWS_A_READ, self.size)
            columns = {name: _values(name, self._column(name, start, stop)) for name in names}
            yield from ({name: values[at] for name, values in columns.items()} for at in range(stop - start))

    def arrow(self, name: str) -> Any:
        import pyarrow

        try:
            return self._column(name, 0, self.size).to_arrow()
        except (pyarrow.ArrowException, TypeError, ValueError, OverflowError):
            return None

    def extended(self, positions: Sequence[int], kept: Mapping[str, str], added: Mapping[str, Column]) -> Any:
        new = _frame_of(added, len(positions), self._frame.implementation)
        if not kept:
            return new.to_native()
        frame = self._frame if len(positions) == self.size else self._taken(positions)
        frame = frame.drop([name for name in self.columns if name not in kept])
        frame = frame.rename({old: name for old, name in kept.items() if old != name})
        return frame.with_columns(*new.iter_columns()).to_native()

    def _column(self, name: str, start: int, stop: int) -> nw.Series[Any]:
        return self._frame.get_column(name)[start:stop]

    def _taken(self, positions: Sequence[int]) -> nw.DataFrame[Any]:
        return self._frame[list(positions)]


class _Arrow(_Columnar):
    def _taken(self, positions: Sequence[int]) -> nw.DataFrame[Any]:
        # Arrow's `take` has no code for some of its types, such as `string_view`. Slices work for all.
        arrow, table = sys.modules["pyarrow"], self._frame.to_native()
        runs = ([position for _, position in run] for _, run in groupby(enumerate(positions), lambda x: x[1] - x[0]))
        parts = [table.slice(0, 0), *(table.slice(run[0], len(run)) for run in runs)]
        taken: nw.DataFrame[Any] = nw.from_native(arrow.concat_tables(parts).combine_chunks(), eager_only=True)
        return taken


class _Pandas(_Columnar):
    keeps_objects = True

    def __init__(self, table: Any) -> None:
        names = [
            ".".join(map(str, each)).rstrip(".") if isinstance(each, tuple) else str(each) for each in table.columns
        ]
        _check_names(names)
        self._table, self._library = table, nw.get_native_namespace(table.iloc[:, :0].set_axis([], axis=1))
        levels = {str(name): number for number, name in enumerate(table.index.names) if name is not None}
        self._levels = {name: number for name, number in levels.items() if name not in names}
        self.columns, self.size, self.index_names = names, len(table), list(self._levels)
        self._places = {name: number for number, name in enumerate(names)}

    def extended(self, positions: Sequence[int], kept: Mapping[str, str], added: Mapping[str, Column]) -> Any:
        labels = [self._table.columns[self._places[old]] if old == new else new for old, new in kept.items()]
        table = self._table.iloc[list(positions), [self._places[name] for name in kept]]
        # Joined by position, since an index may repeat.
        new = self._library.DataFrame({name: self._series_of(column) for name, column in added.items()})
        joined = self._library.concat([table.set_axis(labels, axis=1).reset_index(drop=True), new], axis=1)
        if (depth := table.columns.nlevels) > 1:
            padded = [each if isinstance(each, tuple) else (each, *[""] * (depth - 1)) for each in joined.columns]
            joined.columns = self._library.MultiIndex.from_tuples(padded)
        joined.attrs = table.attrs
        return joined.set_axis(table.index).rename_axis(columns=table.columns.names)

    def originals(self) -> Iterator[dict[str, Any]]:
        labels = dict(zip(self.columns, self._table.columns, strict=True))
        return ({labels.get(name, name): value for name, value in row.items()} for row in super().originals())

    def _column(self, name: str, start: int, stop: int) -> nw.Series[Any]:
        if name in self._levels:
            series = self._table.index[start:stop].get_level_values(self._levels[name]).to_series()
        else:
            series = self._table.iloc[start:stop, self._places[name]]
        column: nw.Series[Any] = nw.from_native(series.rename(name), series_only=True)
        return column

    def _series_of(self, column: Column) -> Any:
        values, dtype = column.values, column.dtype
        if dtype == nw.List(nw.Float32):
            values = [None if each is None else sys.modules["numpy"].frombuffer(each, "float32") for each in values]
        if dtype == nw.Datetime:
            return nw.new_series("", values, dtype, backend=self._library).to_native()
        text = self._library.Series([""]).dtype
        return self._library.Series(values, dtype=text if dtype == nw.String else _NULLABLE.get(dtype, object))


class _Dataset(_Columnar):
    def __init__(self, dataset: Any) -> None:
        if dataset.format["type"] == "custom":
            raise InputError(
                "The dataset has a transform, and forebay.run reads what is stored. Apply it with map(), or drop it "
                "with with_format(None)."
            )
        self._dataset, self.columns, self.size = dataset, list(dataset.column_names), len(dataset)
        self._stored: dict[str, Any] = {}

    def originals(self) -> Iterator[dict[str, Any]]:
        yield from self._dataset.with_format(None)

    def extended(self, positions: Sequence[int], kept: Mapping[str, str], added: Mapping[str, Column]) -> Any:
        datasets = sys.modules["datasets"]
        new = datasets.Dataset(_frame_of(added, len(positions), nw.Implementation.PYARROW).to_native())
        if not kept:
            return new
        chosen = self._dataset if len(positions) == self.size else self._dataset.select(positions)
        chosen = chosen.select_columns(list(kept)).rename_columns(
            {old: name for old, name in kept.items() if old != name}
        )
        if positions:
            joined = datasets.concatenate_datasets([chosen, new], axis=1, info=None, split=chosen.split)
        else:
            # Joining leaves out a dataset with no rows, and so its columns.
            features = datasets.Features({**chosen.features, **new.features})
            joined = datasets.Dataset(features.arrow_schema.empty_table(), split=chosen.split)
        return joined.with_format(self._dataset.format["type"], **self._dataset.format["format_kwargs"])

    def _column(self, name: str, start: int, stop: int) -> nw.Series[Any]:
        # As Arrow has it, an image is the bytes of its file, and is not decoded.
        if name not in self._stored:
            self._stored[name] = self._dataset.with_format("arrow", columns=[name])
        part: nw.DataFrame[Any] = nw.from_native(self._stored[name][start:stop], eager_only=True)
        return part.get_column(name)


def _check_names(names: Sequence[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"The table has several columns named {repeated[0]!r}. Rename all but one.")


def _values(name: str, series: nw.Series[Any]) -> list[Any]:
    try:
        values = series.to_list()
    except (ValueError, OverflowError) as error:
        raise InputError(f"Cannot read the column {name!r}: {error}") from None
    if series.dtype == nw.Float32:
        values = [_shortest(each) if isinstance(each, float) else each for each in values]
    return [None if is_null else each for each, is_null in zip(values, series.is_null().to_list(), strict=True)]


def _shortest(widened: float) -> float:
    """Return a 32-bit float as it prints. Widened, 19.99 would be 19.989999771118164."""
    shorter = (float(f"{widened:.{digits}g}") for digits in range(6, 10))
    return next(
        (each for each in shorter if abs(each) < 3.4e38 and struct.pack("f", each) == struct.pack("f", widened)),
        widened,
    )


def _frame_of(columns: Mapping[str, Column], size: int, backend: Any) -> nw.DataFrame[Any]:
    """Build a table in parts, so that its vectors are never all lists at once."""
    parts = []
    for start in range(0, size or 1, _ROWS_A_WRITE):
        part = slice(start, start + _ROWS_A_WRITE)
        first, *others = (
            nw.new_series(name, list(map(_listed, values[part])), dtype, backend=backend)
            for name, (dtype, values) in columns.items()
        )
        parts.append(first.to_frame().with_columns(*others))
    return nw.concat(parts)


def _listed(value: Any) -> Any:
    return value.tolist() if isinstance(value, array) else value
