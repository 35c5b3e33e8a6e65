"""A text file's lines, however it was saved."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, cast

from forebay.errors import ConfigurationError, InputError
from forebay.source import Readable, Source

LONGEST_LINE = 32 * 2**20
"""In characters. Several page images fit in it."""

_UNDECODED = re.compile("[\udc80-\udcff]+")
_NOT_ASCII = re.compile("[^\x00-\x7f]+")
# Windows-1252 is now and then valid UTF-8 by chance, as in `weiß…`. That gives one character of a rare script.
_SURELY_UTF_8 = re.compile("[\xa0-\u017f\u1e00-\u2bff\ufeff\U00010000-\U0001ffff]|[^\x00-\x7f\udc80-\udcff]{2}")
_ENOUGH_RUNS = 10_000
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_GZIP = b"\x1f\x8b"
_NOT_TEXT = {
    b"PK\x03\x04": "a ZIP or Excel file. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV",
    b"PAR1\x15": "a Parquet file",
    b"%PDF": "a PDF. `forebay extract` reads those",
    b"\x89PNG": "an image. `forebay extract` reads those",
    b"\xff\xd8\xff": "an image. `forebay extract` reads those",
    _GZIP: "gzip inside gzip. Unpack it",
    b"BZh91AY": "a bzip2 file. Unpack it",
    b"\xfd7zXZ": "an xz file. Unpack it",
    b"\x28\xb5\x2f\xfd": "a Zstandard file. Unpack it",
}
_TAR = (257, b"ustar")


class TextFile:
    def __init__(
        self, source: Path | Readable, encoding: str | None = None, *, is_windows_1252: bool | None = None
    ) -> None:
        """Telling `is_windows_1252` from an earlier reading saves a pass over the whole file."""
        self._source: Readable = Source(source) if isinstance(source, Path) else source
        self.name = self._source.name
        self._is_gzip = self._source.start(2) == _GZIP
        with self._bytes() as file:
            found = self._encoding_of(file.read(512))
        self._encoding = _text_encoding(encoding) if encoding else found
        self._may_guess = encoding is None and found == "utf-8"
        runs, long_runs = self._count_stray_runs() if self._may_guess and is_windows_1252 is None else (0, 0)
        self.is_windows_1252 = is_windows_1252 or runs > 0
        # Western words have an accent here and there. Whole words outside ASCII are of another code page.
        self.is_in_another_alphabet = long_runs > 1 and 2 * long_runs > runs

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line that is not blank, stripped, with its number."""
        for number, line in self.whole_lines():
            # Joined files have a byte order mark in the middle, and DOS ends a file with Ctrl-Z.
            if text := line.strip().strip("\ufeff\x1a").strip():
                yield number, text

    def whole_lines(self) -> Iterator[tuple[int, str]]:
        """Any line ending comes as "\\n". Bytes that fit no encoding stay as surrogates."""
        for number, line in enumerate(self._parts(LONGEST_LINE + 1, by_line=True), 1):
            if len(line) > LONGEST_LINE and not line.endswith("\n"):
                raise self.too_long(number)
            yield number, self.mended(line)

    def pieces(self, size: int) -> Iterator[str]:
        """For a file whose lines may be of any length. The caller has to have each whole value `mended`."""
        return self._parts(size, by_line=False)

    def text(self) -> str:
        """All of it, for a file that is one value."""
        whole = next(self.pieces(LONGEST_LINE + 1), "")
        if len(whole) > LONGEST_LINE:
            raise InputError(f"{self.name} is longer than {LONGEST_LINE:,} characters")
        return self.mended(whole).strip("\ufeff\x1a")

    def mended(self, text: str) -> str:
        """In a file that is not all UTF-8, a text is Windows-1252 unless it has plain signs of UTF-8.

        One with those and with stray bytes is damaged, and is left to fail.
        """
        if text.isascii() or not self._may_guess or _SURELY_UTF_8.search(text):
            return text
        if not (self.is_windows_1252 or has_undecoded_bytes(text)):
            return text
        return text.encode(errors="surrogateescape").decode("cp1252", errors="surrogateescape")

    def too_long(self, line: int, advice: str = "") -> InputError:
        return InputError(f"{self.name}, line {line}: longer than {LONGEST_LINE:,} characters{advice}")

    def _count_stray_runs(self) -> tuple[int, int]:
        """Of bytes outside ASCII that are not UTF-8: all, and those of four bytes or more."""
        runs = long_runs = line_length = 0
        for piece in self.pieces(2**20):
            if has_undecoded_bytes(piece):
                stray = [run for run in _NOT_ASCII.findall(piece) if has_undecoded_bytes(run)]
                runs += len(stray)
                long_runs += sum(len(run.encode(errors="surrogateescape")) >= 4 for run in stray)
            line_length = 0 if "\n" in piece else line_length + len(piece)
            # Enough is known, or the file is about to be refused.
            if runs > _ENOUGH_RUNS or line_length > LONGEST_LINE:
                break
        return runs, long_runs

    def _parts(self, size: int, *, by_line: bool) -> Iterator[str]:
        lines = 0
        errors = "surrogateescape" if self._encoding == "utf-8" else "strict"
        with self._bytes() as raw, io.TextIOWrapper(raw, self._encoding, errors) as file:
            try:
                for part in iter(partial(file.readline if by_line else file.read, size), ""):
                    lines += 1 if by_line else part.count("\n")
                    yield part
            except UnicodeError:
                raise InputError(
                    f"{self.name}, after line {lines}: not valid {self._encoding.upper()}. "
                    "It is cut short, joined from files of different encodings, or of another encoding."
                ) from None

    @contextmanager
    def _bytes(self) -> Iterator[IO[bytes]]:
        with self._source.opened() as file:
            try:
                yield cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb")) if self._is_gzip else file
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                raise InputError(f"{self.name} is a gzip file that is damaged or cut short: {error}") from None

    def _encoding_of(self, start: bytes) -> str:
        for magic, kind in _NOT_TEXT.items():
            if start.startswith(magic):
                raise InputError(f"{self.name} is not text, but {kind}.")
        if start.startswith(_TAR[1], _TAR[0]) and b"\0" in start[:100]:
            raise InputError(f"{self.name} is not text, but a tar archive. Unpack it.")
        for mark, encoding in _MARKS:
            if start.startswith(mark):
                return encoding
        # Most of what starts a file is ASCII, so the zero bytes of UTF-16 show even without a mark.
        even, odd = start[:64:2].count(0), start[1:64:2].count(0)
        if max(even, odd) >= max(len(start[:64]) // 4, 2) and min(even, odd) * 4 < max(even, odd):
            return "utf-16-le" if odd > even else "utf-16-be"
        return "utf-8"


def read_text(path: Path) -> str:
    """All of a small file or a pipe."""
    with Source.of(path) as source:
        return TextFile(source).text()


def has_undecoded_bytes(text: str) -> bool:
    return not text.isascii() and _UNDECODED.search(text) is not None


def _text_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name).close()
    except (LookupError, ValueError):
        raise ConfigurationError(f"--encoding: {name!r} is no text encoding. Try one like cp1251 or gbk.") from None
    return codecs.lookup(name).name
