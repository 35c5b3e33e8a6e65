"""Where results go. JSON Lines is its own journal. A table or an array is made at the end from a journal beside it."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from forebay.batch.journal import JOURNAL_STARTS
from forebay.errors import InputError
from forebay.files.atomic import atomic_write, writing_errors
from forebay.system.extras import require_extra
from forebay.tables.writing import SUFFIXES, Rows, columns_of, write_table

_NOT_WRITTEN = (".xls", ".xlsm", ".ods", ".gz", ".zip")


class Output:
    def __init__(self, path: Path, journal_path: Path | None = None) -> None:
        if not path.name:
            raise InputError(f"Cannot write {path}: it has to be a file")
        self.path = path
        self.name = str(path)
        self.suffix = path.suffix.lower()
        self.is_table = self.suffix in SUFFIXES
        self.is_array = self.suffix == ".json"
        beside = path.with_name(f"{path.name}.journal") if self.is_table or self.is_array else path
        self.journal_path = journal_path or beside
        self._digests = path.with_name(f".{path.name}.written")
        """Digests of the files that we wrote, by which someone's edit is noticed."""

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Have the output for one run, whose journal may be opened inside the block."""
        self.check()
        yield

    @contextmanager
    def backed_up(self) -> Iterator[None]:
        """Keep the open journal safe while the block runs, and the output at its end. A local file needs nothing."""
        yield

    def reworded(self, text: str) -> str:
        """Return a message with the output's files named as the user knows them."""
        return text

    def check(self) -> None:
        """Raise InputError now for an output that could not be written at the end of the run."""
        if self.suffix in _NOT_WRITTEN:
            raise InputError(f"Cannot write {self.path}: the output is .jsonl, .json, .csv, .tsv, .xlsx or .parquet")
        if self.suffix == ".parquet":
            require_extra("parquet", ("pyarrow",), "Writing Parquet needs pyarrow.")
        if self.path == Path("-"):
            raise InputError("A run resumes from its output, so that has to be a file. --show prints the answers.")
        with writing_errors(self.path):
            if self.journal_path == self.path or not self.path.exists():
                return
            if not self.path.is_file():
                raise InputError(f"Cannot write {self.path}: it has to be a file")
            if not self.path.stat().st_size:
                return
            if not self.journal_path.exists() and not self._adopt_lines():
                raise InputError(f"{self.path} exists, with no journal beside it. Choose another output, or delete it.")
            if not (self._digests.exists() and _digest_of(self.path) in self._digests.read_bytes()):
                raise InputError(
                    f"{self.path} has changed since it was written, and the changes would be lost. Move it away or "
                    f"delete it, and the same command makes it again from {self.journal_path}."
                )

    def check_room(self, rows: int) -> None:
        if self.suffix == ".xlsx":
            from forebay.tables.xlsx import MOST_ROWS

            if rows >= MOST_ROWS:
                raise InputError(
                    f"Cannot write {self.path}: a sheet holds {MOST_ROWS - 1:,} rows. Choose CSV or Parquet."
                )

    def earlier_columns(self) -> list[str]:
        """Return the columns of the table that is about to be replaced."""
        self.check()
        with writing_errors(self.path):
            return columns_of(self.path) if self.path.exists() and self.path.stat().st_size else []

    def write_table(self, columns: Sequence[str], rows: Rows, metadata: dict[bytes, bytes] | None = None) -> None:
        with self._replacing() as file:
            write_table(file, self.suffix, columns, rows, metadata)

    def write_array(self) -> None:
        """Write the journal's lines as the items of a JSON array."""
        with self._replacing() as file, self.journal_path.open("rb") as lines:
            file.write(b"[")
            file.writelines((b",\n" if number else b"\n") + line.rstrip() for number, line in enumerate(lines))
            file.write(b"\n]\n")

    @contextmanager
    def _replacing(self) -> Iterator[IO[bytes]]:
        with atomic_write(self.path) as file:
            yield file
            file.flush()
            self.check()
            self._note_as_own(Path(file.name))

    def _note_as_own(self, path: Path) -> None:
        with self._digests.open("ab", buffering=0) as digests:
            digests.write(_digest_of(path) + b"\n")
            os.fsync(digests.fileno())

    def _adopt_lines(self) -> bool:
        """Make a journal of a .json file of format 1, which held JSON Lines, and return whether it is one."""
        with self.path.open("rb") as lines:
            if not (self.is_array and lines.peek().startswith(JOURNAL_STARTS)):
                return False
            self._note_as_own(self.path)
            with atomic_write(self.journal_path) as journal:
                shutil.copyfileobj(lines, journal)
        return True


def fields_of(value: Any, names: Sequence[str]) -> list[Any]:
    """Return the fields of a structured answer, each of which becomes a column."""
    return [value.get(name) if isinstance(value, dict) else None for name in names]


def _digest_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()
