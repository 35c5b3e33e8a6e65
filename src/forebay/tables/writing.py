"""Writing rows as CSV, TSV, Excel or Parquet."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from forebay.tables.cells import as_text, guarded

Rows = Callable[[], Iterator[Sequence[Any]]]

SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")


def write_table(
    file: IO[bytes], suffix: str, columns: Sequence[str], rows: Rows, metadata: dict[bytes, bytes] | None = None
) -> None:
    """Write the rows, which some formats read twice: once to learn the columns' types. Parquet keeps the metadata."""
    if suffix == ".parquet":
        from forebay.tables.parquet_writing import write_parquet

        write_parquet(file, columns, rows, metadata or {})
    elif suffix == ".xlsx":
        from forebay.tables.xlsx_writing import write_xlsx

        write_xlsx(file, columns, rows)
    else:
        _write_delimited(file, _delimiter_of(suffix), columns, rows)


def columns_of(path: Path) -> list[str]:
    """Return the columns of a table that `write_table` wrote."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        import pyarrow.parquet

        return list(pyarrow.parquet.read_schema(path).names)
    if suffix == ".xlsx":
        from forebay.tables.xlsx import first_row_of

        return first_row_of(path)
    with path.open(encoding="utf-8-sig", newline="") as file:
        return next(csv.reader(file, delimiter=_delimiter_of(suffix)))


def _delimiter_of(suffix: str) -> str:
    return "\t" if suffix == ".tsv" else ","


def _write_delimited(file: IO[bytes], delimiter: str, columns: Sequence[str], rows: Rows) -> None:
    # Without the byte order mark, Excel takes UTF-8 for the local code page.
    text = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="")
    try:
        writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_ALL)
        writer.writerow(map(_cell, columns))
        writer.writerows(map(_cell, row) for row in rows())
    finally:
        text.detach()


def _cell(value: Any) -> str:
    return guarded(value) if isinstance(value, str) else as_text(value)
