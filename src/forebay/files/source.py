"""The bytes of an input. They are read more than once, and have to be the same each time."""

import io
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol, Self

from forebay.errors import InputError

STANDARD_INPUT = Path("-")


class Readable(Protocol):
    """Bytes that can be read more than once."""

    @property
    def name(self) -> str: ...

    def opened(self) -> AbstractContextManager[IO[bytes]]: ...

    def start(self, size: int) -> bytes: ...


class Source:
    def __init__(self, path: Path, copy: IO[bytes] | None = None) -> None:
        self.path = path
        self.name = "standard input" if copy and path == STANDARD_INPUT else str(path)
        self._copy = copy
        with self._explained():
            if not (copy or stat.S_ISREG(path.stat().st_mode)):
                raise InputError(f"Cannot read {path}: it is not a regular file")
            self._version = self._present_version()

    @classmethod
    @contextmanager
    def of(cls, path: Path) -> Iterator[Self]:
        """Yield the source for a path or a pipe. A pipe is first copied to a file with no name, which no crash
        leaves."""
        if path == STANDARD_INPUT or _is_pipe(path):
            with _copy_of(path) as copy:
                yield cls(path, copy)
        else:
            yield cls(path)

    @contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        """Open the source. Open it only once at a time, since readers of a pipe's copy share one position."""
        with self._explained(), io.BufferedReader(_CheckedFile(self._place(), self._check_unchanged)) as file:
            file.seek(0)
            yield file

    def is_at(self, path: Path) -> bool:
        try:
            return not self._copy and self.path.samefile(path)
        except OSError:
            return False

    def start(self, size: int) -> bytes:
        with self.opened() as file:
            return file.read(size)

    def _place(self) -> Path | int:
        return os.dup(self._copy.fileno()) if self._copy else self.path

    def _check_unchanged(self) -> None:
        with self._explained():
            if self._present_version() != self._version:
                raise InputError(f"{self.name} changed while it was being read")

    def _present_version(self) -> tuple[int, int, int] | None:
        status = None if self._copy else self.path.stat()
        return status and (status.st_ino, status.st_size, status.st_mtime_ns)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"Cannot read {self.name}: {error.strerror or error}") from None


@dataclass(frozen=True)
class InMemory:
    name: str
    content: bytes

    def opened(self) -> IO[bytes]:
        return io.BytesIO(self.content)

    def start(self, size: int) -> bytes:
        return self.content[:size]


class _CheckedFile(io.FileIO):
    """A file that checks after each read that it has not changed, so no byte from after a change gets out."""

    def __init__(self, file: Path | int, check: Callable[[], None]) -> None:
        super().__init__(file)
        self._check = check

    def readinto(self, buffer: Any) -> int:
        size = super().readinto(buffer)
        self._check()
        return size


def names_a_file(given: str) -> bool:
    """Return whether a flag that takes either a text or a file was given a file."""
    try:
        return Path(given).is_file() or Path(given).is_fifo()
    except (OSError, ValueError):
        return False


def _is_pipe(path: Path) -> bool:
    try:
        return path.is_fifo()
    except OSError:
        return False


def _copy_of(path: Path) -> IO[bytes]:
    if path == STANDARD_INPUT and (sys.stdin is None or sys.stdin.isatty()):
        raise InputError("Nothing is piped to standard input. Name a file, or pipe the rows in.")
    try:
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        with sys.stdin.buffer if path == STANDARD_INPUT else path.open("rb") as pipe:
            shutil.copyfileobj(pipe, copy)
        copy.flush()
    except OSError as error:
        raise InputError(f"Cannot copy the piped input to the folder that TMPDIR names: {error.strerror}") from None
    return copy
