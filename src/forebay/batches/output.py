"""Where results go. JSON Lines is its own journal. A table is made at the end from a journal beside it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from forebay.errors import InputError
from forebay.extras import require_extra
from forebay.replacing import replacing, writing_errors
from forebay.tables.writing import SUFFIXES, Rows, write_table

_NOT_WRITTEN = (".xlsx", ".xls", ".ods", ".gz", ".zip")


class Output:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._suffix = path.suffix.lower()
        self.is_table = self._suffix in SUFFIXES
        self.journal_path = path.with_name(f"{path.name}.journal") if self.is_table else path

    def check(self) -> None:
        """Raises InputError for what would otherwise show only after the night's run."""
        if self._suffix in _NOT_WRITTEN:
            raise InputError(f"Cannot write {self.path}: the output is .jsonl, .csv, .tsv or .parquet")
        if self._suffix == ".parquet":
            require_extra("parquet", ("pyarrow",), "Writing Parquet needs pyarrow.")
        with writing_errors(self.path):
            if not (self.is_table and self.path.exists()):
                return
            table = self.path.stat()
            if not self.path.is_file():
                raise InputError(f"Cannot write {self.path}: it has to be a file")
            if table.st_size and not self.journal_path.exists():
                raise InputError(f"{self.path} exists, with no journal beside it. Choose another output, or delete it.")
            if table.st_size and table.st_mtime_ns > self.journal_path.stat().st_mtime_ns:
                raise InputError(
                    f"{self.path} has changed since it was written, and the changes would be lost. "
                    f"Move it away or delete it: it is made again from {self.journal_path}."
                )

    def write_table(self, columns: Sequence[str], rows: Rows) -> None:
        self.check()
        with replacing(self.path) as file:
            write_table(file, self._suffix, columns, rows)
            file.flush()
            # By which a later edit is told from our own writing.
            journal = self.journal_path.stat()
            os.utime(file.fileno(), ns=(journal.st_atime_ns, journal.st_mtime_ns))


def fields_of(value: Any, names: Sequence[str]) -> list[Any]:
    """A structured answer, spread over columns."""
    return [value.get(name) if isinstance(value, dict) else None for name in names]
