"""Finding the documents in a folder."""

import hashlib
import os
from collections import Counter, deque
from pathlib import Path
from typing import NamedTuple

from forebay.documents import file_types
from forebay.errors import InputError

_OF_THE_SYSTEM = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


class Document(NamedTuple):
    name: str
    """Its path from the folder."""
    stamp: list[int] | None
    """Its size and the time of its last change, or None if it cannot be reached."""
    is_supported: bool = True


class Folder:
    """Lists the documents in a folder, skipping hidden files. A single file stands for a folder with only that in
    it."""

    def __init__(self, path: Path, output: Path | None = None) -> None:
        self._output = output and output.resolve()
        self.documents: list[Document] = []
        self.others: Counter[str] = Counter()
        """The files that are not documents, by their extension."""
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
        self.documents.sort(key=lambda document: os.fsencode(document.name))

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
            self.documents.append(Document(prefix, None))
            return []
        return sorted(path.iterdir())

    def _add(self, name: str, *, is_sure: bool = False) -> None:
        path = self.root / name
        suffix = path.suffix.lower()
        is_known = suffix in file_types.SUFFIXES or _starts_like_one(path)
        is_unsupported = not is_known and suffix in file_types.UNSUPPORTED
        if not is_known and path == self._output:
            return
        if not (is_sure or is_known or is_unsupported):
            self.others[suffix or "no ending"] += 1
        elif os.path.isfile(path):  # noqa: PTH113
            status = path.stat()
            self.documents.append(Document(name, [status.st_size, status.st_mtime_ns], not is_unsupported))
        else:
            self.documents.append(Document(name, None))


def _starts_like_one(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            start = file.read(16)
    except OSError:
        return False
    return file_types.is_image(start) or start.startswith(b"%PDF-")
