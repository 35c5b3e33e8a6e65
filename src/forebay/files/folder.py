"""Finding the files of one kind in a folder, such as its documents or its recordings."""

import enum
import hashlib
import os
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from forebay.errors import InputError

_OF_THE_SYSTEM = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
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
    """Its size and the time of its last change, or None if it cannot be reached."""
    is_supported: bool = True


class Folder:
    """Lists the wanted files in a folder, without hidden ones. A single file stands for a folder of one."""

    def __init__(self, path: Path, output: Path | None, is_wanted: Callable[[Path], Wanted]) -> None:
        self._output = output and output.resolve()
        self._is_wanted = is_wanted
        self._others: Counter[str] = Counter()
        self.files: list[ListedFile] = []
        try:
            if path.is_file():
                self.root = path.absolute().parent.resolve()
                self._add(path.name, is_sure=True)
                return
            self.root = path.resolve()
            path.stat()
            self._walk()
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"Cannot read {getattr(error, 'filename', path)}: {getattr(error, 'strerror', error)}"
            ) from None
        self.files.sort(key=lambda file: os.fsencode(file.name))

    @property
    def others_in_words(self) -> str:
        """How many files are left out, by their extension."""
        return ", ".join(f"{suffix} ({count:,})" for suffix, count in self._others.most_common(_LISTED_SUFFIXES))

    def digest_of(self, name: str) -> str:
        with (self.root / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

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
                if path.name.startswith((".", "~$")) or path.name in _OF_THE_SYSTEM:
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
