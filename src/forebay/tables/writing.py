"""Writing rows as CSV, TSV or Parquet."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

Rows = Callable[[], Iterator[Sequence[Any]]]

SUFFIXES = (".csv", ".tsv", ".parquet")

_FORMULA = re.compile(r"[\t\r]|\s*+[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"-\d++([.,]\d++)?")
_GROUP_ROWS = 4096
_GROUP_SIZE = 2**23


def write_table(file: IO[bytes], suffix: str, columns: Sequence[str], rows: Rows) -> None:
    if suffix == ".parquet":
        _write_parquet(file, columns, rows)
        return
    # Without the byte order mark, Excel takes UTF-8 for the local code page.
    text = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="")
    try:
        writer = csv.writer(text, delimiter="\t" if suffix == ".tsv" else ",", quoting=csv.QUOTE_ALL)
        writer.writerow(map(_cell, columns))
        writer.writerows(map(_cell, row) for row in rows())
    finally:
        text.detach()


def as_text(value: Any) -> str:
    if value is None:
        return ""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, bool | list | dict) else str(value)


def _cell(value: Any) -> str:
    """A spreadsheet would run a text that starts like a formula. The apostrophe keeps it text."""
    text = as_text(value)
    return f"'{text}" if isinstance(value, str) and _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _write_parquet(file: IO[bytes], columns: Sequence[str], rows: Rows) -> None:
    import pyarrow
    import pyarrow.parquet

    kinds: list[set[str]] = [set() for _ in columns]
    for row in rows():
        for seen, value in zip(kinds, row, strict=True):
            if value is not None:
                seen.add(_kind(value))
    types = {
        ("bool",): pyarrow.bool_(),
        ("int",): pyarrow.int64(),
        ("float",): pyarrow.float64(),
        ("float", "int"): pyarrow.float64(),
        ("long",): pyarrow.int64(),
        ("int", "long"): pyarrow.int64(),
        ("floats",): pyarrow.list_(pyarrow.float64()),
        ("floats", "ints"): pyarrow.list_(pyarrow.float64()),
        ("ints",): pyarrow.list_(pyarrow.int64()),
    }
    typed = [types.get(tuple(sorted(seen))) for seen in kinds]
    schema = pyarrow.schema(
        [(_utf8(name), kind or pyarrow.string()) for name, kind in zip(columns, typed, strict=True)]
    )
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for group in _groups(rows()):
            by_column = zip(zip(*group, strict=True), typed, strict=True)
            arrays = [list(values) if kind else [_utf8(value) for value in values] for values, kind in by_column]
            writer.write_table(pyarrow.table(arrays, schema=schema))


def _kind(value: Any) -> str:
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        # A long one would lose digits as a float.
        return "int" if abs(value) < 2**53 else "long" if abs(value) < 2**63 else "text"
    if isinstance(value, list) and value and (kinds := set(map(_kind, value))) <= {"float", "int"}:
        return "floats" if "float" in kinds else "ints"
    return "float" if isinstance(value, float) else "text"


def _utf8(value: Any) -> str | None:
    return None if value is None else as_text(value).encode(errors="backslashreplace").decode()


def _groups(rows: Iterator[Sequence[Any]]) -> Iterator[list[Sequence[Any]]]:
    group: list[Sequence[Any]] = []
    size = 0
    for row in rows:
        group.append(row)
        size += sum(
            len(value) * (1 if isinstance(value, str) else 32) for value in row if isinstance(value, str | list | dict)
        )
        if len(group) == _GROUP_ROWS or size > _GROUP_SIZE:
            yield group
            group, size = [], 0
    if group:
        yield group
