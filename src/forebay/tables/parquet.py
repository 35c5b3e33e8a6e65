"""Parquet, with each value turned into one that JSON has."""

import base64
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from forebay import text_file
from forebay.errors import InputError
from forebay.extras import require_extra
from forebay.source import Source
from forebay.tables.records import Record

MAGIC = b"PAR1"
_ROWS_A_BATCH = 128


def read_parquet(source: Source) -> Iterator[Record]:
    require_extra("parquet", ("pyarrow",), "Reading Parquet needs pyarrow.")
    import pyarrow.parquet

    number = 0
    with source.opened() as file, _explained(source):
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        for batch in table.iter_batches(_ROWS_A_BATCH, use_threads=False):
            source.check_unchanged()
            is_large = batch.nbytes > text_file.LONGEST_LINE
            for values in zip(*map(_values, batch.columns), strict=True):
                number += 1
                if is_large and sum(len(str(value)) for value in values) > text_file.LONGEST_LINE:
                    raise InputError(f"{source.name}, row {number}: longer than {text_file.LONGEST_LINE:,} characters")
                fields = dict(zip(batch.schema.names, map(_as_json, values), strict=True))
                if any(value not in (None, "") for value in fields.values()):
                    yield Record(number, f"row {number}", f"row-{number}", fields)


def _values(column: Any) -> list[Any]:
    import pyarrow

    # Python has no nanoseconds, nor a year past 9999.
    is_time = pyarrow.types.is_temporal(column.type) and not pyarrow.types.is_interval(column.type)
    values: list[Any] = (column.cast(pyarrow.string()) if is_time else column).to_pylist()
    return values


def _as_json(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        # Which is how pandas stores an empty cell.
        return None if math.isnan(value) else value
    if isinstance(value, dict):
        # A struct has every field that any row has.
        return {key: _as_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    return str(value)


@contextmanager
def _explained(source: Source) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise InputError(f"{source.name} is not a Parquet file that can be read, or is cut short: {reason}") from None
