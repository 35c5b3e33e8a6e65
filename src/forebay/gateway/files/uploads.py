"""Reading a form with one file: an upload, which goes straight on to the store, or a recording."""

import asyncio
import encodings
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from encodings.aliases import aliases

from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from forebay.gateway.body_budget import stream_body
from forebay.gateway.errors import ApiError, invalid_value
from forebay.gateway.files.store import Writer

FORM_BYTES = 2**16
"""The limit on all of a form but the file's content."""
_WRITE_BYTES = 2**20
_LONGEST_FILENAME = 255
_CHARSETS = {name for name in aliases.values() if not name.endswith("_codec")} - {"rot_13", "mbcs", "utf_7"} | {
    "koi8_u",
    "cp874",
    "utf_8_sig",
}


@dataclass
class Form:
    fields: dict[str, str] = field(default_factory=dict)
    lists: dict[str, list[str]] = field(default_factory=dict)
    """The fields whose names end in brackets, which may be repeated."""
    filename: str | None = None
    file_charset: str | None = None
    """The charset in the file's own Content-Type."""

    def charset(self) -> str | None:
        """Return the encoding that the upload names for its file, or raise an ApiError if it is unknown."""
        given = self.fields.get("charset") or self.file_charset
        return checked_charset(given, "charset") if given else None


def checked_charset(given: str, param: str) -> str:
    # Python also has codecs that unpack, run in quadratic time or read escapes. None of those is listed.
    name = encodings.normalize_encoding(given.lower()) if given.isascii() else ""
    if (name := aliases.get(name, name)) not in _CHARSETS:
        raise invalid_value(param, f"{given[:40]!r} is no charset. Try one like windows-1252 or shift_jis")
    return name


async def receive_form(
    request: Request, writer: Writer, most_bytes: int, too_large: ApiError, reserve: Callable[[int], Awaitable[None]]
) -> Form:
    """Read the form, and write its file to `writer`. `reserve` gets the size so far, and raises if there is no room."""
    stall_seconds = request.scope["gateway"].settings.gateway.stall_seconds
    reader = FormReader(request.headers.get("content-type", ""))
    async for piece in stream_body(request, stall_seconds):
        reader.feed(piece)
        if (size := writer.size + len(reader.content)) > most_bytes:
            raise too_large
        if len(reader.content) >= _WRITE_BYTES:
            await reserve(size)
            await asyncio.to_thread(writer.write, reader.take())
    form = reader.end()
    await reserve(writer.size + len(reader.content))
    await asyncio.to_thread(writer.write, reader.take())
    return form


class FormReader:
    """Takes a form apart as it comes. It raises an ApiError for one that is bad, or too large beside its file."""

    def __init__(self, content_type: str) -> None:
        kind, options = parse_options_header(content_type)
        if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
            raise invalid_value(None, "This route takes multipart/form-data, with the field file")
        self.form = Form()
        self.content = bytearray()
        """What has come of the file, and has not been taken."""
        self._other_bytes = 0
        self._is_whole = False
        self._header = bytearray()
        self._value = bytearray()
        self._disposition: dict[bytes, bytes] = {}
        self._type_options: dict[bytes, bytes] = {}
        with _explained():
            self._parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                    "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                    "on_header_end": self._end_header,
                    "on_part_data": self._add,
                    "on_part_end": self._end_part,
                    "on_end": self._end,
                },
            )

    def feed(self, piece: bytes) -> None:
        had = len(self.content)
        with _explained():
            self._parser.write(piece)
        self._other_bytes += len(piece) - (len(self.content) - had)
        if self._other_bytes > FORM_BYTES:
            raise ApiError(413, "too_large", f"The form has more than {FORM_BYTES:,} bytes beside its file")

    def end(self) -> Form:
        if not self._is_whole:
            raise invalid_value(None, "The form is cut short")
        if self.form.filename is None:
            raise invalid_value("file", "The form has no field 'file'")
        return self.form

    def take(self) -> bytearray:
        taken, self.content = self.content, bytearray()
        return taken

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = parse_options_header(bytes(self._value))[1]
        elif self._header.lower() == b"content-type":
            self._type_options = parse_options_header(bytes(self._value))[1]
        self._header.clear()
        self._value.clear()

    def _add(self, data: bytes, start: int, end: int) -> None:
        (self.content if self._disposition.get(b"name") == b"file" else self._value).extend(data[start:end])

    def _end_part(self) -> None:
        name = self._disposition.get(b"name", b"").decode(errors="replace")
        if name.endswith("[]"):
            self.form.lists.setdefault(name[:-2], []).append(self._value.decode(errors="replace"))
        elif name != "file":
            self.form.fields[name] = self._value.decode(errors="replace")
        elif self.form.filename is None:
            # It is only ever shown. A client may still join it to a folder, so it has no folders of its own.
            given = re.split(r"[/\\]", self._disposition.get(b"filename", b"").decode(errors="replace"))[-1]
            self.form.filename = given[-_LONGEST_FILENAME:] if given.strip(".") else "upload"
            self.form.file_charset = self._type_options.get(b"charset", b"").decode(errors="replace")
        else:
            raise invalid_value("file", "The form has more than one file")
        self._disposition, self._type_options = {}, {}
        self._value.clear()

    def _end(self) -> None:
        self._is_whole = True


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except FormParserError as error:
        raise invalid_value(None, f"The body is not a valid multipart form: {error}") from None
