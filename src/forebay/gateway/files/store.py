"""The content of files and journals, in a folder or an object store. Every call blocks.

Names are made by the gateway, and an object never changes once it is whole.
"""

import errno
import io
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from forebay.batch.remote_store import Range
from forebay.errors import ConfigurationError
from forebay.files.atomic import sync_folder
from forebay.settings.loading import default_data_folder
from forebay.system.extras import require_extra

BLOCK_BYTES = 8 * 2**20
"""The size of one request to an object store. S3 takes at most 10,000 of them for one object."""
READ_BYTES = BLOCK_BYTES // 4
_FORMAT = "v1"


class StoreFailed(Exception):
    """The store failed, perhaps only for now. It is no OSError, which would be taken for trouble with Redis."""


class Gone(StoreFailed):
    """The store answers, and has no such object."""


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except StoreFailed:
        raise
    except FileNotFoundError as error:
        raise Gone(f"{error} is not in gateway.files_url") from None
    except Exception as error:  # Each kind of store has errors of its own.
        raise StoreFailed(f"{type(error).__name__}: {error}") from None


class Store:
    def __init__(self, url: str | None) -> None:
        if url and url.startswith(("s3://", "s3a://")):
            require_extra("s3", ("s3fs",), "gateway.files_url is in S3, which needs s3fs.")
        try:
            # Another replica changes what a listing holds.
            self._fs, root = fsspec.url_to_fs(url or str(default_data_folder() / "files"), use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise ConfigurationError(f"Bad setting gateway.files_url: {error}") from None
        self._root = f"{root.rstrip('/')}/{_FORMAT}"
        self._is_local = isinstance(self._fs, LocalFileSystem)

    def check(self) -> None:
        name = f"checks/{secrets.token_hex(8)}"
        try:
            if self._is_local:
                # It holds every tenant's prompts.
                Path(self._root).mkdir(0o770, parents=True, exist_ok=True)
            self.put(name, b"forebay")
            self.remove(name)
        except (StoreFailed, OSError) as error:
            raise ConfigurationError(f"Cannot write to gateway.files_url: {error}") from None

    def writer(self, name: str) -> "Writer":
        path = self._path(name)
        with _translated():
            if self._is_local:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                return Writer(Path(path).open("wb"), Path(path).parent)
            return Writer(self._fs.open(path, "wb", block_size=BLOCK_BYTES), None)

    def put(self, name: str, content: bytes) -> None:
        with self.writer(name) as writer:
            writer.write(content)

    def read_ranges(self, ranges: Sequence[Range]) -> bytes:
        """Return some parts of objects, joined. An object store is asked for them side by side."""
        wanted = [part for part in ranges if part.start < part.end]
        paths = [self._path(part.name) for part in wanted]
        starts, ends = [part.start for part in wanted], [part.end for part in wanted]
        with _translated():
            pieces = self._fs.cat_ranges(paths, starts, ends, on_error="return") if wanted else []
            for part, piece in zip(wanted, pieces, strict=True):
                if isinstance(piece, Exception):
                    raise piece
                if len(piece) < part.end - part.start:
                    raise Gone(f"{part.name} is shorter in gateway.files_url than it was")
        return b"".join(pieces)

    def remove(self, name: str) -> None:
        with suppress(Gone), _translated():
            self._fs.rm(self._path(name), recursive=True)

    def names_in(self, folder: str) -> list[str]:
        with _translated():
            return [path.rpartition("/")[2] for path in self._fs.ls(self._path(folder), detail=False)]

    def remove_from(self, folder: str, names: Sequence[str]) -> None:
        """Remove some objects, and their folder if that leaves it empty."""
        with _translated():
            if names:
                self._fs.rm([self._path(f"{folder}/{name}") for name in names])
            if names and self._is_local:
                self._fs.rmdir(self._path(folder))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"


class Writer:
    """Writes one object, which is whole and outlives a power cut once `close` has returned."""

    def __init__(self, file: Any, folder: Path | None) -> None:
        self._file = file
        self._folder = folder
        self.size = 0

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self.discard()
        else:
            self.close()

    def write(self, content: bytes | bytearray) -> None:
        with _translated():
            self._file.write(content)
        self.size += len(content)

    def close(self) -> None:
        with _translated(), self._file:
            if self._folder:
                self._file.flush()
                os.fsync(self._file.fileno())
                for folder in (self._folder, self._folder.parent):
                    sync_folder(folder)

    def discard(self) -> None:
        """Stop writing. The caller has to remove whatever is left of the object."""
        with suppress(StoreFailed), _translated():
            if self._folder:
                self._file.close()
            else:
                self._file.discard()
                self._file.closed = True


def content_of(item_id: str) -> str:
    """Return the name in the store of a file's content, or of the folder with a batch's journal or a response."""
    folder = "files" if item_id.startswith("file-") else "responses" if item_id.startswith("resp_") else "journals"
    return f"{folder}/{item_id}"


@dataclass(frozen=True)
class StoredFile:
    """A file in the store, with the interface that `TextFile` reads."""

    store: Store
    name: str
    size: int
    read_bytes: Callable[[], int] = lambda: READ_BYTES
    """Says how much to read ahead."""

    @contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        with io.BufferedReader(self.raw()) as file:
            yield file

    def raw(self) -> io.RawIOBase:
        return _Ranges(self)

    def start(self, size: int) -> bytes:
        return self.part(0, size)

    def part(self, start: int, size: int) -> bytes:
        end = min(start + size, self.size)
        return self.store.read_ranges([Range(content_of(self.name), start, end)])


class _Ranges(io.RawIOBase):
    """Reads a stored file with one request for each block, since no connection would last through a night's batch."""

    def __init__(self, file: StoredFile) -> None:
        self._file = file
        self._at = 0
        self._block = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        here = self._at - len(self._block)
        if (at := offset + (0, here, self._file.size)[whence]) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        if here <= at <= self._at:
            self._block = self._block[at - here :]
        else:
            self._at, self._block = at, memoryview(b"")
        return at

    def readinto(self, buffer: Any) -> int:
        if not self._block:
            self._block = memoryview(self._file.part(self._at, self._file.read_bytes()))
            self._at += len(self._block)
        piece, self._block = self._block[: len(buffer)], self._block[len(buffer) :]
        buffer[: len(piece)] = piece
        return len(piece)
