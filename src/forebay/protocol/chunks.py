"""The chunks of a streamed answer, and how to tell that none is missing."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from pydantic import Field
from pydantic_core import from_json

from forebay import errors, strict_json
from forebay.errors import StreamInterrupted
from forebay.protocol.errors import error_from_event
from forebay.protocol.gathering import AnswerGatherer, Gatherer
from forebay.protocol.reasoning import flattened
from forebay.protocol.replies import ChatReply, CompletionReply, Message, Open, Usage, in_strict_json, typed
from forebay.protocol.requests import Body
from forebay.protocol.sse import SseReader

Event = dict[str, Any]
"""A chunk as the server sent it."""

CUT_SHORT = ("abort", "error")
RESTARTED: Event = {"restarted": True, "choices": []}
"""Tells the reader of a job's stream that the answer starts again."""
REPEATED_FIELDS = ("id", "object", "created", "model")


class ChunkChoice(Open):
    index: int = 0
    delta: Message | None = None
    """A chat's chunk has this, where a completion's has `text`."""
    text: str | None = None
    finish_reason: str | None = None
    logprobs: dict[str, Any] | None = None


class Chunk(Open):
    """One chunk of a stream. `text`, `reasoning` and `finish_reason` are the first choice's; with `n`, read
    `choices`."""

    choices: list[ChunkChoice] = Field(default_factory=list)
    usage: Usage | None = None
    restarted: bool = False
    """In a job's stream, this says that all earlier chunks are void and the answer starts again."""

    @property
    def text(self) -> str:
        first = self._first()
        return (first and (first.delta.content if first.delta else first.text)) or ""

    @property
    def reasoning(self) -> str:
        first = self._first()
        return first.delta.thoughts if first and first.delta else ""

    @property
    def finish_reason(self) -> str | None:
        first = self._first()
        return first.finish_reason if first else None

    def _first(self) -> ChunkChoice | None:
        for choice in self.choices:
            if choice.index == 0:
                return choice
        return None


class ChunkReader:
    """Turns the bytes of one reply into events, and raises where they are not a whole answer."""

    def __init__(self, choices_asked_for: int = 1) -> None:
        self._sse = SseReader()
        self._expected = choices_asked_for
        self._reasons: dict[int, str | None] = {}
        self._head: Event = {}
        self._usage: Any = None
        self.count = 0
        self.is_done = False

    @property
    def summary(self) -> dict[str, Any]:
        """The reply so far, without its text."""
        choices = [{"finish_reason": reason} for reason in self._reasons.values()]
        return {"id": self._head.get("id"), "model": self._head.get("model"), "usage": self._usage, "choices": choices}

    def feed(self, piece: bytes) -> Iterator[Event]:
        """Yield the events that `piece` completes. It is a generator so that those before an error still get out."""
        for data in self._sse.feed(piece):
            if self.is_done or not data or data.isspace():
                continue
            if data.startswith(b"[DONE]"):
                self.is_done = True
            else:
                yield self._read(data)

    def end(self) -> None:
        """Raise unless the stream that has just ended was whole. Without a [DONE], each choice needs a finish
        reason."""
        are_all_whole = len(self._reasons) >= self._expected and all(self._reasons.values())
        if self.is_done:
            # A server that names no finish reason at all is taken at its word.
            is_whole = are_all_whole or (len(self._reasons) >= self._expected and not any(self._reasons.values()))
        else:
            is_whole = are_all_whole and not self._sse.is_inside_event
        if not is_whole:
            raise errors.StreamInterrupted(f"The stream stopped after {self.count} chunks, before its end", 200)

    def _read(self, data: bytes) -> Event:
        try:
            event = _parsed(data)
        except ValueError:
            quote = data[:200].decode(errors="replace")
            raise errors.MalformedSse("An event in the stream is not JSON in UTF-8", 200, quote) from None
        if not isinstance(event, dict):
            raise errors.MalformedSse("An event in the stream is no JSON object", 200, event)
        if event.get("error") or event.get("object") == "error":
            raise error_from_event(event)
        if event.get("choices") is None and event.get("usage"):
            event["choices"] = []
        if not isinstance(event.get("choices"), list):
            raise errors.MalformedSse("An event in the stream has no list of choices", 200, event)
        for choice in event["choices"]:
            self._note(choice, event)
        self._head = self._head or event
        self._usage = event.get("usage") or self._usage
        self.count += 1
        return event

    def _note(self, choice: Any, event: Event) -> None:
        if not isinstance(choice, dict) or not isinstance(index := choice.get("index", 0), int):
            raise errors.MalformedSse("An event in the stream has a bad choice", 200, event)
        if isinstance(choice.get("delta"), dict):
            choice["delta"] = flattened(choice["delta"])
        reason = choice.get("finish_reason")
        if reason in CUT_SHORT:
            raise errors.StreamInterrupted(f"The server gave the answer up, with the reason {reason!r}", 200, event)
        self._reasons[index] = reason or self._reasons.get(index)


def _parsed(data: bytes) -> Any:
    try:
        return from_json(data, allow_inf_nan=False)
    except ValueError:
        # This one also refuses what is nested too deeply.
        from_json(data)
        return json.loads(data, parse_constant=in_strict_json)


def _with_usage(body: Body) -> Body:
    return body | {"stream": True, "stream_options": {"include_usage": True} | (body.get("stream_options") or {})}


def has_content(event: Event) -> bool:
    """Return whether a chunk has more than the counts of tokens, which only a caller who asked for them expects."""
    return bool(event["choices"] or event.get("restarted"))


def is_streamable(reply: Any) -> bool:
    choices = reply.get("choices") if isinstance(reply, dict) else None
    return isinstance(choices, list) and all(isinstance(choice, dict) for choice in choices)


def _framed(event: Event) -> bytes:
    return b"data: %s\n\n" % strict_json.dumps(event, separators=(",", ":")).encode()


def as_event(reply: dict[str, Any]) -> Event:
    """Return a whole reply as the single chunk of a stream."""
    if not is_streamable(reply):
        raise errors.UnexpectedFormat("The reply has a bad field 'choices'", 200, reply)
    choices = [
        {"index": index} | {"delta" if name == "message" else name: value for name, value in choice.items()}
        for index, choice in enumerate(reply["choices"])
    ]
    for choice in choices:
        if isinstance(delta := choice.get("delta"), dict):
            choice["delta"] = dict(flattened(delta))
    return reply | {"choices": choices}


def gather(chunks: Iterable[Chunk]) -> ChatReply | CompletionReply:
    """Join the chunks of a stream into one reply, with its reasoning, tool calls and log probabilities."""
    gatherer = Gatherer()
    for chunk in chunks:
        if chunk.restarted:
            gatherer = Gatherer()
        else:
            gatherer.add(chunk.model_dump(exclude_unset=True))
    return typed_reply(gatherer.reply())


def typed_reply(reply: dict[str, Any]) -> ChatReply | CompletionReply:
    if not reply["choices"]:
        raise StreamInterrupted("There is no chunk to make a reply from")
    return typed(ChatReply, reply) if "message" in reply["choices"][0] else typed(CompletionReply, reply)


class StreamFormat(NamedTuple):
    """How the streams of a route are asked for, read, and written again by the gateway."""

    request: Callable[[Body], Body]
    """Turns a request into one for a stream that ends with its counts of tokens."""
    reader: Callable[[int], ChunkReader]
    gatherer: Callable[[], AnswerGatherer]
    as_event: Callable[[dict[str, Any]], Event]
    has_content: Callable[[Event], bool]
    frame: Callable[[Event], bytes]
    end: bytes


OPENAI_STREAM = StreamFormat(
    _with_usage, ChunkReader, AnswerGatherer, as_event, has_content, _framed, b"data: [DONE]\n\n"
)
