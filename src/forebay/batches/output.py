"""Where results go. JSON Lines is its own journal. A table is made at the end from a journal beside it."""

import hashlib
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
        if not path.name:
            raise InputError(f"Cannot write {path}: it has to be a file")
        self.path = path
        self._suffix = path.suffix.lower()
        self.is_table = self._suffix in SUFFIXES
        self.journal_path = path.with_name(f"{path.name}.journal") if self.is_table else path
        self._digests = path.with_name(f".{path.name}.written")
        """Of the tables that we wrote, by which someone's edit is told from them."""

    def check(self) -> None:
        """Raises InputError for what would otherwise show only after the night's run."""
        if self._suffix in _NOT_WRITTEN:
            raise InputError(f"Cannot write {self.path}: the output is .jsonl, .csv, .tsv or .parquet")
        if self._suffix == ".parquet":
            require_extra("parquet", ("pyarrow",), "Writing Parquet needs pyarrow.")
        if self.path == Path("-"):
            raise InputError("A run resumes from its output, so that has to be a file. --show prints the answers.")
        with writing_errors(self.path):
            if not (self.is_table and self.path.exists()):
                return
            if not self.path.is_file():
                raise InputError(f"Cannot write {self.path}: it has to be a file")
            if not self.path.stat().st_size:
                return
            if not self.journal_path.exists():
                raise InputError(f"{self.path} exists, with no journal beside it. Choose another output, or delete it.")
            if not (self._digests.exists() and _digest_of(self.path) in self._digests.read_bytes()):
                raise InputError(
                    f"{self.path} has changed since it was written, and the changes would be lost. Move it away or "
                    f"delete it, and the same command makes it again from {self.journal_path}."
                )

    def write_table(self, columns: Sequence[str], rows: Rows) -> None:
        with replacing(self.path) as file:
            write_table(file, self._suffix, columns, rows)
            file.flush()
            self.check()
            with self._digests.open("ab") as digests:
                digests.write(_digest_of(Path(file.name)) + b"\n")


def fields_of(value: Any, names: Sequence[str]) -> list[Any]:
    """A structured answer, spread over columns."""
    return [value.get(name) if isinstance(value, dict) else None for name in names]


def _digest_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()
