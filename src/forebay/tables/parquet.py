"""Parquet, with each value turned into one that JSON has."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from forebay.errors import InputError
from forebay.files.source import Source
from forebay.files.text import LONGEST_LINE
from forebay.system.extras import require_extra
from forebay.tables.cells import Typed, cell_of
from forebay.tables.records import Record

MAGIC = b"PAR1"
_ROWS_A_BATCH = 128
_LOCAL_TIME = re.compile(r"[1-9]\d{3}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d{1,3}0*)?")


def read_parquet(source: Source) -> Iterator[Record]:
    number = 0
    with _batches(source) as batches:
        for batch in batches:
            is_large = batch.nbytes > LONGEST_LINE
            for values in zip(*map(_values, batch.columns), strict=True):
                number += 1
                if is_large and sum(len(str(value)) for value in values) > LONGEST_LINE:
                    raise InputError(f"{source.name}, row {number}: longer than {LONGEST_LINE:,} characters")
                fields = dict(zip(batch.schema.names, map(cell_of, values), strict=True))
                if any(value not in (None, "") for value in fields.values()):
                    yield Record(number, f"row {number}", f"row-{number}", fields)


def read_as_stored(source: Source) -> Iterator[Record]:
    """Yield each row with its cells as Arrow arrays of one value, for copying into another Parquet file."""
    with _batches(source) as batches:
        rows = (
            {name: column.slice(index, 1) for name, column in columns}
            for batch in batches
            for columns in [list(zip(batch.schema.names, batch.columns, strict=True))]
            for index in range(batch.num_rows)
        )
        for number, fields in enumerate(rows, 1):
            yield Record(number, f"row {number}", f"row-{number}", fields)


def metadata_of(source: Source) -> dict[bytes, bytes]:
    with _opened(source) as table:
        return dict(table.schema_arrow.metadata or {})


@contextmanager
def _batches(source: Source) -> Iterator[Iterator[Any]]:
    with _opened(source) as table:
        yield table.iter_batches(_ROWS_A_BATCH, use_threads=False)


@contextmanager
def _opened(source: Source) -> Iterator[Any]:
    require_extra("parquet", ("pyarrow",), "Reading Parquet needs pyarrow.")
    import pyarrow.parquet

    with source.opened() as file, _explained(source):
        yield pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)


def _values(column: Any) -> list[Any]:
    import pyarrow

    if pyarrow.types.is_float32(column.type):
        # Widened, 19.99 would be 19.989999771118164.
        return [text and float(text) for text in column.cast(pyarrow.string()).to_pylist()]
    if pyarrow.types.is_duration(column.type):
        column = column.cast(pyarrow.duration("us"), safe=False)
    elif pyarrow.types.is_timestamp(column.type) or pyarrow.types.is_time(column.type):
        # Python has no nanoseconds.
        return [text and _moment(text) for text in column.cast(pyarrow.string()).to_pylist()]
    values: list[Any] = column.to_pylist()
    return values


def _moment(text: str) -> str:
    text = re.sub(r"\.0+(?!\d)", "", text)
    return Typed(text, datetime.fromisoformat(text)) if _LOCAL_TIME.fullmatch(text) else text


@contextmanager
def _explained(source: Source) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise InputError(f"{source.name} is not a Parquet file that can be read, or is cut short: {reason}") from None
