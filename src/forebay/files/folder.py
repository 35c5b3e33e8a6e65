"""Finding the files of one kind in a folder, such as its documents, its recordings or its shards."""

import enum
import hashlib
import io
import os
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path, PurePath, PurePosixPath
from typing import Any, NamedTuple

from forebay.errors import InputError
from forebay.files.remote import download, filesystem_of, is_on_the_web, is_url, local_path, shown, store_errors

_OF_THE_SYSTEM = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
_VERSIONS = ("ETag", "etag", "md5Hash", "blob_id", "LastModified", "last_modified", "updated", "mtime", "created")
"""The facts by which stores say that a file has changed."""
_LISTED_SUFFIXES = 8


class Wanted(enum.Enum):
    YES = enum.auto()
    NO = enum.auto()
    UNSUPPORTED = enum.auto()
    """The file is of the kind that is meant, in a format that cannot be read."""


class ListedFile(NamedTuple):
    name: str
    """Its path from the folder."""
    stamp: list[int] | None
    """Its size and a number that changes with it, or None if it cannot be reached."""
    is_supported: bool = True


IsWanted = Callable[[PurePath], Wanted]
"""Judges a file. It gets a `Path`, and so can look inside, only for one on this machine."""


class Folder(ABC):
    """Lists the wanted files in a folder, without hidden ones. A single file stands for a folder of one."""

    name: str
    """Where it is, as a whole path or as a URL that can be shown."""

    def __init__(self) -> None:
        self._others: Counter[str] = Counter()
        self.files: list[ListedFile] = []

    @staticmethod
    def at(location: str, output: str | None, is_wanted: IsWanted) -> "Folder":
        """List a local folder or one at a URL. The output may lie in it, and is not counted as left out."""
        if is_url(location):
            return _RemoteFolder(location, output, is_wanted)
        return _LocalFolder(local_path(location), local_path(output) if output else None, is_wanted)

    @property
    def others_in_words(self) -> str:
        """How many files are left out, by their extension."""
        return ", ".join(f"{suffix} ({count:,})" for suffix, count in self._others.most_common(_LISTED_SUFFIXES))

    @abstractmethod
    def location_of(self, name: str) -> str: ...

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def read(self, name: str) -> bytes:
        """Return a file's content. Raises OSError for a fault of that file, and InputError for one of a store."""

    @abstractmethod
    def digest_of(self, name: str) -> str:
        """Return the SHA-256 of a file. It raises as `read` does."""

    def path_of(self, name: str) -> Path | None:
        """Return a file's path, if it is on this machine."""
        return None


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in _OF_THE_SYSTEM


class _RemoteFolder(Folder):
    def __init__(self, url: str, output: str | None, is_wanted: IsWanted) -> None:
        super().__init__()
        self._url, self._last = url.rstrip("/"), ("", b"")
        filesystem, root = filesystem_of(url)
        with store_errors("read", url):
            found = {root: filesystem.info(root)} if is_on_the_web(url) else filesystem.find(root, detail=True)
        if not found:
            raise InputError(f"Cannot read {shown(url)}: there is no file there")
        self._is_one_file = list(found) == [root]
        self.name = shown(self._url).rpartition("/")[0] if self._is_one_file else shown(self._url)
        self._names = set()
        for path, facts in found.items():
            name = shown(self._url).rpartition("/")[2] if self._is_one_file else path[len(root) :].lstrip("/")
            self._names.add(name)
            # Some programs store an empty object for each folder.
            if facts.get("type") != "file" or not name or name.endswith("/") or any(map(is_hidden, name.split("/"))):
                continue
            if (wanted := is_wanted(PurePosixPath(name))) is not Wanted.NO or self._is_one_file:
                self.files.append(ListedFile(name, _stamp_of(facts), wanted is not Wanted.UNSUPPORTED))
            elif not (output and self.location_of(name).startswith(output)):
                self._others[PurePosixPath(name).suffix.lower() or "no ending"] += 1
        self.files.sort(key=lambda file: os.fsencode(file.name))

    def location_of(self, name: str) -> str:
        return self._url if self._is_one_file else f"{self._url}/{name}"

    def has(self, name: str) -> bool:
        return name in self._names

    def read(self, name: str) -> bytes:
        # A file is read for its digest, and at once again for its job.
        if self._last[0] != name:
            try:
                download(self.location_of(name), content := io.BytesIO())
            except InputError as error:
                if isinstance(error.__context__, FileNotFoundError | PermissionError):
                    raise OSError(0, str(error).partition(": ")[2]) from None
                raise
            self._last = name, content.getvalue()
        return self._last[1]

    def digest_of(self, name: str) -> str:
        return hashlib.sha256(self.read(name)).hexdigest()


def _stamp_of(facts: dict[str, Any]) -> list[int]:
    version = next((facts[name] for name in _VERSIONS if facts.get(name)), None)
    # With no version the file gets a new number each time, so that its content decides.
    mark = os.urandom(6) if version is None else hashlib.sha256(str(version).encode()).digest()[:6]
    return [facts.get("size") or 0, int.from_bytes(mark)]


class _LocalFolder(Folder):
    def __init__(self, path: Path, output: Path | None, is_wanted: IsWanted) -> None:
        super().__init__()
        self._output = output and output.resolve()
        self._is_wanted = is_wanted
        try:
            if path.is_file():
                self.root = path.absolute().parent.resolve()
                self._add(path.name, is_sure=True)
            else:
                self.root = path.resolve()
                path.stat()
                self._walk()
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"Cannot read {getattr(error, 'filename', path)}: {getattr(error, 'strerror', error)}"
            ) from None
        self.name = str(self.root)
        self.files.sort(key=lambda file: os.fsencode(file.name))

    def location_of(self, name: str) -> str:
        return str(self.root / name)

    def has(self, name: str) -> bool:
        return os.path.lexists(self.root / name)

    def read(self, name: str) -> bytes:
        return (self.root / name).read_bytes()

    def digest_of(self, name: str) -> str:
        with (self.root / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def path_of(self, name: str) -> Path:
        return self.root / name

    def _walk(self) -> None:
        seen = set()
        unread = deque([""])
        while unread:
            prefix = unread.popleft()
            status = (self.root / prefix).stat()
            # Links can lead in a circle, or to one folder twice.
            if (status.st_dev, status.st_ino) in seen:
                continue
            seen.add((status.st_dev, status.st_ino))
            for path in self._entries(prefix):
                if is_hidden(path.name):
                    continue
                if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises at a link into a closed folder
                    # A folder goes by its own name where it also has a link's.
                    (unread.append if path.is_symlink() else unread.appendleft)(f"{prefix}{path.name}/")
                else:
                    self._add(prefix + path.name)

    def _entries(self, prefix: str) -> list[Path]:
        path = self.root / prefix
        if prefix and not os.access(path, os.R_OK | os.X_OK):
            self.files.append(ListedFile(prefix, None))
            return []
        return sorted(path.iterdir())

    def _add(self, name: str, *, is_sure: bool = False) -> None:
        path = self.root / name
        wanted = self._is_wanted(path)
        if wanted is not Wanted.YES and path == self._output:
            return
        if wanted is Wanted.NO and not is_sure:
            self._others[path.suffix.lower() or "no ending"] += 1
        elif os.path.isfile(path):  # noqa: PTH113
            status = path.stat()
            self.files.append(ListedFile(name, [status.st_size, status.st_mtime_ns], wanted is not Wanted.UNSUPPORTED))
        else:
            self.files.append(ListedFile(name, None))
