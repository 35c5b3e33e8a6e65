"""The copy of a journal in an object store, where nothing can be appended to.

It is a folder of parts named `GENERATION-START-END`. A generation starts with the whole journal as one part, and each
start of a run and each rewrite of the journal begins a new one.
"""

import os
import re
import secrets
import shutil
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

from forebay.files.remote import BLOCK_BYTES

_PART = re.compile(r"(\d{8}[0-9a-f]{8})-(\d+)-(\d+)")


class _Part(NamedTuple):
    start: int
    end: int
    path: str


class TakenOver(Exception):
    """The latest generation is not this run's."""


class StoredJournal:
    """Its methods raise what the store raises."""

    def __init__(self, filesystem: Any, folder: str) -> None:
        self._filesystem, self._folder = filesystem, folder
        self._file: IO[bytes] | None = None
        """The file of the present generation. While it is open, no file that replaces it can have its number."""
        self._sent = 0
        self.generation = max(self._generations(), default=None)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def fetch(self, file: IO[bytes]) -> None:
        at = 0
        for part in sorted(self._generations().get(self.generation or "", ())):
            if part.start == at:
                with self._filesystem.open(part.path, "rb", block_size=BLOCK_BYTES) as stored:
                    shutil.copyfileobj(stored, file, BLOCK_BYTES)
                at = part.end

    def store(self, path: Path) -> None:
        """Store the bytes that the journal has gained, or all of it if it is another file now."""
        latest = max(self._generations(), default="")
        # A run that has taken over and ended may have left no generation at all.
        if latest != self.generation if self._file else latest > (self.generation or ""):
            raise TakenOver
        if self._file and os.path.samestat(os.fstat(self._file.fileno()), path.stat()):
            self._sent = self._send(self._file, str(self.generation), self._sent)
            return
        generation = f"{int((self.generation or '0')[:8]) + 1:08}{secrets.token_hex(4)}"
        self.close()
        # If the reply is lost the part may be there all the same, and must not pass for another run's.
        self._file, self.generation, file = None, generation, path.open("rb")
        try:
            self._sent, self._file = self._send(file, generation, 0), file
        finally:
            if not self._file:
                file.close()
        self._remove(lambda name: not name.startswith(generation))

    def remove(self) -> None:
        self._remove(lambda _: True)
        # Where folders are real, one is left.
        if self._filesystem.isdir(self._folder) and not self._filesystem.ls(self._folder):
            self._filesystem.rm(self._folder, recursive=True)

    def _send(self, file: IO[bytes], generation: str, start: int) -> int:
        if (end := os.fstat(file.fileno()).st_size) == start and self._file:
            return end
        self._filesystem.makedirs(self._folder, exist_ok=True)
        with self._filesystem.open(f"{self._folder}/{generation}-{start}-{end}", "wb", block_size=BLOCK_BYTES) as part:
            for at in range(start, end, BLOCK_BYTES):
                part.write(os.pread(file.fileno(), min(BLOCK_BYTES, end - at), at))
        return end

    def _listed(self) -> dict[str, int]:
        """Return the size of each part, by its name."""
        found = self._filesystem.find(self._folder, detail=True)
        sizes = {path.rpartition("/")[2]: facts["size"] for path, facts in found.items()}
        return {name: size for name, size in sizes.items() if _PART.fullmatch(name)}

    def _generations(self) -> dict[str, list[_Part]]:
        """Return the whole parts of each generation that has its first."""
        parts: defaultdict[str, list[_Part]] = defaultdict(list)
        for name, size in self._listed().items():
            generation, start, end = name.split("-")
            if int(end) - int(start) == size:
                parts[generation].append(_Part(int(start), int(end), f"{self._folder}/{name}"))
        return {generation: own for generation, own in parts.items() if not min(own).start}

    def _remove(self, is_meant: Callable[[str], bool]) -> None:
        if names := list(filter(is_meant, self._listed())):
            self._filesystem.rm([f"{self._folder}/{name}" for name in names])
