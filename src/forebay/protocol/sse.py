"""Server-sent events, by the rules of the HTML standard. Only an event's data is of use here."""

from codecs import BOM_UTF8

from forebay.errors import MalformedSse

LARGEST_EVENT = 64 * 2**20
"""The limit on one event in bytes. The log probabilities of a whole long prompt fit in it."""


class SseReader:
    """Reads events from bytes that are cut anywhere. It never decodes them, so a character cut in two does no harm."""

    def __init__(self, largest_event: int = LARGEST_EVENT) -> None:
        self._largest = largest_event
        self._line = bytearray()
        self._data: bytearray | None = None
        self._is_first_line = True
        self._after_cr = False

    @property
    def is_inside_event(self) -> bool:
        return self._data is not None or bool(self._line)

    def feed(self, piece: bytes) -> list[bytes]:
        """Return the data of each event that `piece` completes."""
        if not piece:
            return []
        if self._after_cr and piece.startswith(b"\n"):
            piece = piece[1:]
        self._after_cr = piece.endswith(b"\r")
        if b"\r" in piece:
            piece = piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, rest = piece.split(b"\n")
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        if lines and self._is_first_line:
            lines[0], self._is_first_line = lines[0].removeprefix(BOM_UTF8), False
        self._line += rest
        events = [event for line in lines if (event := self._take(line)) is not None]
        if len(self._line) + len(self._data or b"") > self._largest:
            raise MalformedSse(f"An event in the stream is over {self._largest:,} bytes", 200)
        return events

    def _take(self, line: bytes) -> bytes | None:
        if not line:
            data, self._data = self._data, None
            return None if data is None else bytes(data)
        field, _, value = line.partition(b":")
        if field == b"data":
            if self._data is None:
                self._data = bytearray()
            else:
                self._data += b"\n"
            self._data += value.removeprefix(b" ")
        return None
