"""A text file's lines, however it was saved."""

import codecs
import hashlib
import io
import os
import re
import stat
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from forebay.errors import InputError

LONGEST_LINE = 32 * 2**20
"""In characters. Several page images fit in it."""

_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "ZIP or Excel", b"PAR1": "Parquet", b"%PDF": "PDF"}


class TextFile:
    """It is read twice, first to count and identify it, and so has to be a regular file that does not change."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise InputError(f"Cannot read {path}: it is not a regular file")
            with path.open("rb") as file:
                self._version = _version(file.fileno())
                self._encoding = self._encoding_of(file.read(4))
        except OSError as error:
            raise self._unreadable(error) from None

    def survey(self) -> tuple[int, str]:
        """Count the lines that are not blank, and give a digest that does not depend on encoding or line endings."""
        digest = hashlib.sha256()
        count = 0
        for number, text in self.lines():
            if not count and text == "[":
                raise InputError(f"{self.path} is a JSON array. Forebay reads JSON Lines: one object on each line.")
            count += 1
            digest.update(f"{number}:{text}\n".encode(errors="surrogatepass"))
        return count, digest.hexdigest()

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line that is not blank, stripped, with its number. Bytes that fit no encoding stay as surrogates."""
        number = 0
        errors = "surrogateescape" if self._encoding == "utf-8" else "strict"
        try:
            with self.path.open("rb") as raw, io.TextIOWrapper(raw, self._encoding, errors) as file:
                for number, line in enumerate(iter(partial(file.readline, LONGEST_LINE + 1), ""), 1):
                    if _version(raw.fileno()) != self._version:
                        raise InputError(f"{self.path} changed while it was being read")
                    if len(line) > LONGEST_LINE and not line.endswith("\n"):
                        raise InputError(f"{self.path}, line {number}: longer than {LONGEST_LINE:,} characters")
                    # Joined files have a byte order mark in the middle, and DOS ends a file with Ctrl-Z.
                    if text := line.strip().strip("\ufeff\x1a").strip():
                        yield number, text if text.isascii() else _mend_encoding(text)
        except UnicodeError:
            raise InputError(f"{self.path}, after line {number}: not valid {self._encoding.upper()}") from None
        except OSError as error:
            raise self._unreadable(error) from None

    def text(self) -> str:
        """All of it, for a file that is one JSON value."""
        try:
            return self.path.read_text(self._encoding, "replace").strip("\ufeff\x1a")
        except OSError as error:
            raise self._unreadable(error) from None

    def _encoding_of(self, start: bytes) -> str:
        for magic, kind in _NOT_TEXT.items():
            if start.startswith(magic):
                raise InputError(f"{self.path} is a {kind} file. Forebay reads JSON Lines: one object on each line.")
        for mark, encoding in _MARKS:
            if start.startswith(mark):
                return encoding
        # JSON starts with ASCII, so the zero byte of UTF-16 shows even without a mark.
        if len(start) == 4 and start[1::2] == b"\0\0":
            return "utf-16-le"
        return "utf-16-be" if len(start) == 4 and start[::2] == b"\0\0" else "utf-8"

    def _unreadable(self, error: OSError) -> InputError:
        return InputError(f"Cannot read {self.path}: {error.strerror}")


def has_undecoded_bytes(text: str) -> bool:
    return not text.isascii() and _UNDECODED.search(text) is not None


def _mend_encoding(text: str) -> str:
    """A line with no UTF-8 in it is Windows-1252. One that mixes the two is damaged, and is left to fail."""
    if not has_undecoded_bytes(text) or _DECODED.search(text):
        return text
    return text.encode(errors="surrogateescape").decode("cp1252", errors="surrogateescape")


def _version(descriptor: int) -> tuple[int, int, int]:
    status = os.fstat(descriptor)
    return status.st_ino, status.st_size, status.st_mtime_ns
