"""Reading an upload's form as it comes, with the file going straight on to the store."""

import asyncio
import encodings
import re
from collections.abc import Awaitable, Callable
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
    filename: str | None = None
    file_charset: str | None = None
    """The charset in the file's own Content-Type."""

    def charset(self) -> str | None:
        """Return the encoding that the upload names for its file, or raise an ApiError if it is unknown."""
        if not (given := self.fields.get("charset") or self.file_charset):
            return None
        # Python also has codecs that unpack, run in quadratic time or read escapes. None of those is listed.
        name = encodings.normalize_encoding(given.lower()) if given.isascii() else ""
        if (name := aliases.get(name, name)) not in _CHARSETS:
            raise invalid_value("charset", f"{given[:40]!r} is no charset. Try one like windows-1252 or shift_jis")
        return name


async def receive_form(
    request: Request, writer: Writer, most_bytes: int, too_large: ApiError, reserve: Callable[[int], Awaitable[None]]
) -> Form:
    """Read the form, and write its file to `writer`. `reserve` gets the size so far, and raises if there is no room."""
    stall_seconds = request.scope["gateway"].settings.gateway.stall_seconds
    kind, options = parse_options_header(request.headers.get("content-type", ""))
    if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise invalid_value(None, "An upload is multipart/form-data, with the fields purpose and file")
    parts, received = _Parts(), 0
    try:
        parser = parts.parser(options[b"boundary"])
        async for piece in stream_body(request, stall_seconds):
            parser.write(piece)
            received += len(piece)
            size = writer.size + len(parts.content)
            if size > most_bytes:
                raise too_large
            if received - size > FORM_BYTES:
                raise ApiError(413, "too_large", f"The form has more than {FORM_BYTES:,} bytes beside its file")
            if len(parts.content) >= _WRITE_BYTES:
                await reserve(size)
                await asyncio.to_thread(writer.write, parts.take())
    except FormParserError as error:
        raise invalid_value(None, f"The body is not a valid multipart form: {error}") from None
    if not parts.is_whole:
        raise invalid_value(None, "The form is cut short")
    if parts.form.filename is None:
        raise invalid_value("file", "The form has no field 'file'")
    await reserve(writer.size + len(parts.content))
    await asyncio.to_thread(writer.write, parts.take())
    return parts.form


class _Parts:
    def __init__(self) -> None:
        self.form = Form()
        self.content = bytearray()
        self.is_whole = False
        self._header = bytearray()
        self._value = bytearray()
        self._disposition: dict[bytes, bytes] = {}
        self._type_options: dict[bytes, bytes] = {}

    def parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_part_data": self._add,
                "on_part_end": self._end_part,
                "on_end": self._end,
            },
        )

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
        if name != "file":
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
        self.is_whole = True
