"""The bytes of an input. They are read more than once, and have to be the same each time."""

import errno
import io
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, Protocol, Self, cast

from forebay.errors import InputError
from forebay.files.remote import download, is_url, local_path, shown

STANDARD_INPUT = Path("-")


class Readable(Protocol):
    """Bytes that can be read more than once."""

    @property
    def name(self) -> str: ...

    def opened(self) -> AbstractContextManager[IO[bytes]]: ...

    def start(self, size: int) -> bytes: ...


class Copies:
    """Holds copies of pipes and of files at URLs in one file with no name, which no crash leaves behind."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None

    def close(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()

    def add(self, name: str, write: Callable[[IO[bytes]], object]) -> Callable[[], io.RawIOBase]:
        """Keep what `write` writes, and return a function that opens it. Each reader has a position of its own."""
        try:
            file = self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            start = file.tell()
            write(cast(IO[bytes], _Checked(file, name)))
            file.flush()
        except OSError as error:
            raise _no_room(name, error) from None
        return partial(_Window, file.fileno(), start, file.tell() - start)


class Source:
    def __init__(self, path: Path, copy: Callable[[], io.RawIOBase] | None = None, name: str | None = None) -> None:
        """Of a copy, the path serves only for its ending."""
        self.path = path
        self.name = name or str(path)
        self._copy = copy
        with self._explained():
            if not (copy or stat.S_ISREG(path.stat().st_mode)):
                raise InputError(f"Cannot read {path}: it is not a regular file")
            self._version = self._present_version()

    @classmethod
    @contextmanager
    def of(cls, path: Path) -> Iterator[Self]:
        """Yield the source for a path or a pipe."""
        with closing(Copies()) as copies:
            yield cls.at(path, copies)

    @classmethod
    def at(cls, location: Path | str, copies: Copies) -> Self:
        """Return the source for a path, a pipe or a URL. The last two are copied, so that they are read only once."""
        if isinstance(location, str) and is_url(location):
            name = shown(location)
            return cls(Path(name), copies.add(name, partial(download, location)), name)
        path = local_path(location) if isinstance(location, str) else location
        if path == STANDARD_INPUT and (sys.stdin is None or sys.stdin.isatty()):
            raise InputError("Nothing is piped to standard input. Name a file, or pipe the rows in.")
        if path == STANDARD_INPUT or _is_pipe(path):
            name = "standard input" if path == STANDARD_INPUT else str(path)
            return cls(path, copies.add("the piped input", partial(_copy_pipe, path)), name)
        return cls(path)

    @contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        with self._explained():
            raw = self._copy() if self._copy else _CheckedFile(self.path, self._check_unchanged)
            with io.BufferedReader(raw) as file:
                yield file

    def start(self, size: int) -> bytes:
        with self.opened() as file:
            return file.read(size)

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

    def __init__(self, file: Path, check: Callable[[], None]) -> None:
        super().__init__(file)
        self._check = check

    def readinto(self, buffer: Any) -> int:
        size = super().readinto(buffer)
        self._check()
        return size


class _Window(io.RawIOBase):
    """Reads a stretch of an open file as if it were a file of its own."""

    def __init__(self, descriptor: int, start: int, size: int) -> None:
        self._descriptor, self._start, self._size, self._at = descriptor, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (at := offset + (0, self._at, self._size)[whence]) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        content = os.pread(self._descriptor, max(min(len(buffer), self._size - self._at), 0), self._start + self._at)
        buffer[: len(content)] = content
        self._at += len(content)
        return len(content)


@dataclass(frozen=True)
class _Checked:
    """Writes to the file of copies, so that a full disk is not taken for a fault of what is being read."""

    file: IO[bytes]
    name: str

    def write(self, content: bytes) -> int:
        try:
            return self.file.write(content)
        except OSError as error:
            raise _no_room(self.name, error) from None


def _no_room(name: str, error: OSError) -> InputError:
    return InputError(f"Cannot copy {name} to the folder that TMPDIR names: {error.strerror}")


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


def _copy_pipe(path: Path, file: IO[bytes]) -> None:
    with sys.stdin.buffer if path == STANDARD_INPUT else path.open("rb") as pipe:
        shutil.copyfileobj(pipe, file)
