"""A text file's lines. Its encoding is never guessed, since a wrong guess garbles text without a sign."""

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
from forebay.files.source import Readable, Source, names_a_file

LONGEST_LINE = 32 * 2**20
"""The limit on a line in characters. Several page images fit in it."""

SAVE_AS_UTF_8 = "Save it as UTF-8."
PASS_ENCODING = "Save it as UTF-8, or name its encoding: --encoding {example}."

_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_GZIP = b"\x1f\x8b"
_NOT_TEXT = {
    b"PK\x03\x04": "a ZIP archive or an office document. Unpack it, or save it as text",
    b"\xd0\xcf\x11\xe0": "an Office file that is old or has a password. Save it as text, or a table as .xlsx",
    b"PAR1\x15": "a Parquet file",
    b"{\\rtf": "Rich Text Format (RTF). Save it as plain text",
    b"%PDF": "a PDF. `forebay extract` reads those",
    b"\x89PNG": "an image. `forebay extract` reads those",
    b"\xff\xd8\xff": "an image. `forebay extract` reads those",
    _GZIP: "gzip inside gzip. Unpack it",
    b"BZh91AY": "a bzip2 file. Unpack it",
    b"\xfd7zXZ": "an xz file. Unpack it",
    b"\x28\xb5\x2f\xfd": "a Zstandard file. Unpack it",
}
_TAR = (257, b"ustar")
_FILE_NAME = re.compile(r"\S+\.(txt|md|j2|jinja2?|prompt)", re.IGNORECASE)

# A decoder reads ahead, so its own error would not tell the line. No decoded text holds this character.
_BAD_BYTES = "\udcff"
codecs.register_error("forebay.mark", lambda error: (_BAD_BYTES, cast(UnicodeDecodeError, error).end))


class TextFile:
    """Reads text in the encoding that its byte order mark names, or else in `encoding`, or else in UTF-8."""

    def __init__(self, source: Path | Readable, encoding: str | None = None, *, advice: str = SAVE_AS_UTF_8) -> None:
        """`advice` ends the message for a file in another encoding, and may have a place for an `{example}`."""
        self._source: Readable = Source(source) if isinstance(source, Path) else source
        self.name = self._source.name
        self._advice = advice
        self._is_gzip = self._source.start(2) == _GZIP
        with self._bytes() as file:
            start = file.read(512)
        self._check_kind(start)
        named = encoding and _text_encoding(encoding)
        marked = next((name for mark, name in _MARKS if start.startswith(mark)), None)
        self._encoding = marked or named or "utf-8"
        if marked:
            self._advice = "Its byte order mark names that encoding, so it is damaged or joined to a file in another."
        elif not self._encoding.startswith(("utf-16", "utf-32")) and b"\0" in start[:4]:
            raise InputError(
                f"{self.name}, line 1: holds zero bytes, so it is not text, or is UTF-16 with no byte order mark. "
                + advice.format(example="utf-16-le" if start[0] else "utf-16-be")
            )

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yield each line that is not blank, stripped, with its number."""
        for number, line in self.whole_lines():
            # Joined files have a byte order mark in the middle, and DOS ends a file with Ctrl-Z.
            if text := line.strip().strip("\ufeff\x1a").strip():
                yield number, text

    def whole_lines(self, *, keeps_endings: bool = False) -> Iterator[tuple[int, str]]:
        """Yield each line with its number. Any line ending comes as "\\n", unless it is to be kept."""
        parts = self._parts(LONGEST_LINE + 1, by_line=True, newline="" if keeps_endings else None)
        for number, line in enumerate(parts, 1):
            if len(line) > LONGEST_LINE and not line.endswith("\n"):
                raise self.too_long(number)
            yield number, line

    def pieces(self, size: int) -> Iterator[str]:
        """Yield the text in pieces, for a file whose lines may be of any length."""
        return self._parts(size, by_line=False)

    def text(self) -> str:
        """Return all of a file that is one value."""
        whole = next(self.pieces(LONGEST_LINE + 1), "")
        if len(whole) > LONGEST_LINE:
            raise InputError(f"{self.name} is longer than {LONGEST_LINE:,} characters")
        return whole.strip("\ufeff\x1a")

    def too_long(self, line: int, advice: str = "") -> InputError:
        return InputError(f"{self.name}, line {line}: longer than {LONGEST_LINE:,} characters{advice}")

    def _parts(self, size: int, *, by_line: bool, newline: str | None = None) -> Iterator[str]:
        line = 1
        with self._bytes() as raw, io.TextIOWrapper(raw, self._encoding, "forebay.mark", newline) as file:
            try:
                for part in iter(partial(file.readline if by_line else file.read, size), ""):
                    if (at := part.find(_BAD_BYTES)) >= 0:
                        raise self._undecodable(line + part.count("\n", 0, at))
                    line += 1 if by_line else part.count("\n")
                    yield part
            except UnicodeError:
                raise self._undecodable(line) from None

    def _undecodable(self, line: int) -> InputError:
        example = "cp1252 for a file from Western Excel" if self._encoding == "utf-8" else "and the right name"
        advice = self._advice.format(example=example)
        return InputError(f"{self.name}, line {line}: not valid {self._encoding.upper()}. {advice}")

    @contextmanager
    def _bytes(self) -> Iterator[IO[bytes]]:
        with self._source.opened() as file:
            try:
                yield cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb")) if self._is_gzip else file
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                raise InputError(f"{self.name} is a gzip file that is damaged or cut short: {error}") from None

    def _check_kind(self, start: bytes) -> None:
        for magic, kind in _NOT_TEXT.items():
            if start.startswith(magic):
                raise InputError(f"{self.name} is not text, but {kind}.")
        if start.startswith(_TAR[1], _TAR[0]) and b"\0" in start[:100]:
            raise InputError(f"{self.name} is not text, but a tar archive. Unpack it.")


def read_text(path: Path) -> str:
    """Return all of a small file or a pipe."""
    with Source.of(path) as source:
        return TextFile(source).text()


def text_or_file(given: str, flag: str) -> str:
    """Return what a flag gives as a text, or as the name of a file that holds it. A name never goes out as the text."""
    if names_a_file(given):
        return read_text(Path(given)).strip()
    if _FILE_NAME.fullmatch(given):
        raise InputError(f"{flag}: there is no file {given}")
    return given


def _text_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name).close()
    except (LookupError, ValueError):
        raise ConfigurationError(f"--encoding: {name!r} is no text encoding. Try one like cp1251 or gbk.") from None
    return codecs.lookup(name).name
