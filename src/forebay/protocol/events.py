"""Streams of named events, as the Responses API and Anthropic's Messages send them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from forebay import errors
from forebay.protocol.chunks import Chunk, Event, StreamFormat, event_in, stopped_early
from forebay.protocol.prompts import as_dict
from forebay.protocol.replies import typed
from forebay.protocol.requests import Body
from forebay.protocol.sse import SseReader

_MOST_HELD = 16
_GROWING = {
    "response.output_text.delta": ("content", "delta"),
    "response.reasoning_text.delta": ("reasoning", "delta"),
    "text_delta": ("content", "text"),
    "thinking_delta": ("reasoning", "thinking"),
}
"""For each type of event or delta that adds to an answer: the field of a chat's delta, and its own field."""


class EventReader(ABC):
    """Reads such a stream. It holds the opening events back until the answer starts.

    vLLM sends them while the request is still in its queue. Held back, they neither pass for progress nor keep a
    request from moving to another server.
    """

    _opening: ClassVar[tuple[str, ...]]

    def __init__(self) -> None:
        self._sse = SseReader()
        self._held: list[Event] = []
        self._has_started = False
        self.count = 0
        self.is_done = False
        self.summary: dict[str, Any] = {}
        """The reply so far, at least with its usage and its reason for ending."""

    def feed(self, piece: bytes) -> Iterator[Event]:
        for data in self._sse.feed(piece):
            if self.is_done or not data.strip() or data.startswith(b"[DONE]"):
                continue
            event = event_in(data)
            if not (isinstance(kind := event.get("type"), str) and kind.isascii() and kind.isprintable()):
                raise errors.MalformedSse("An event in the stream has no type", 200, event)
            # These only keep the connection open.
            if kind in ("ping", "keepalive"):
                continue
            self._note(kind, event)
            self._held.append(event)
            self._has_started = self._has_started or kind not in self._opening or len(self._held) > _MOST_HELD
            if self._has_started:
                events, self._held = self._held, []
                self.count += len(events)
                yield from events

    def end(self) -> None:
        if not self.is_done:
            raise stopped_early(self.count)

    @abstractmethod
    def _note(self, kind: str, event: Event) -> None:
        """Follow the reply, and set `is_done` at its last event. Raise if the server has given the answer up."""


class EventFormat(StreamFormat):
    """The format of a stream that always has its usage, and that ends with an event of its own."""

    end = b""

    def request(self, body: Body) -> Body:
        return body | {"stream": True}

    def frame(self, event: Event) -> bytes:
        return b"event: %s\n%s" % (event["type"].encode(), super().frame(event))


def as_chunk(event: Event) -> Chunk:
    """Return an event of any stream as a chunk, whose text is read as a chat's is. It keeps the event's own fields."""
    if "choices" in event:
        return typed(Chunk, event)
    added = event["delta"] if event.get("type") == "content_block_delta" else event
    ours, its = _GROWING.get(str(as_dict(added).get("type")), ("", ""))
    return typed(Chunk, event | {"choices": [{"delta": {ours: added.get(its)} if ours else {}}]})
