"""The chunks of a streamed answer, how to tell that none is missing, and what any format of stream has to offer."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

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
    data: Any = None
    """In a job's stream, this is a value other than a text that the task has emitted."""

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


class StreamReader(Protocol):
    """Turns the bytes of one reply into events, and raises where they are not a whole answer."""

    count: int
    is_done: bool

    @property
    def summary(self) -> dict[str, Any]: ...

    def feed(self, piece: bytes) -> Iterator[Event]: ...

    def end(self) -> None: ...


class ReplyGatherer(Protocol):
    """Joins the events of a stream into the reply that the server would have sent whole."""

    def add(self, event: Event) -> None: ...

    def reply(self) -> dict[str, Any]: ...


class ChunkReader:
    """Reads a stream of chunks with choices, as a chat's is."""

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
            raise stopped_early(self.count)

    def _read(self, data: bytes) -> Event:
        event = event_in(data)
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


def stopped_early(count: int) -> StreamInterrupted:
    return StreamInterrupted(f"The stream stopped after {count} chunks, before its end", 200)


def event_in(data: bytes) -> Event:
    """Return the object in an event's data, or raise the error that it stands for."""
    try:
        event = _parsed(data)
    except ValueError:
        quote = data[:200].decode(errors="replace")
        raise errors.MalformedSse("An event in the stream is not JSON in UTF-8", 200, quote) from None
    if not isinstance(event, dict):
        raise errors.MalformedSse("An event in the stream is no JSON object", 200, event)
    if event.get("error") or "error" in (event.get("object"), event.get("type")):
        raise error_from_event(event)
    return event


def _parsed(data: bytes) -> Any:
    try:
        return from_json(data, allow_inf_nan=False)
    except ValueError:
        # This one also refuses what is nested too deeply.
        from_json(data)
        return json.loads(data, parse_constant=in_strict_json)


def gather(chunks: Iterable[Chunk]) -> ChatReply | CompletionReply:
    """Join the chunks of a stream into one reply, with its reasoning, tool calls and log probabilities."""
    gatherer = Gatherer()
    for chunk in chunks:
        if "type" in (chunk.model_extra or ()):
            raise errors.InvalidParameters("gather joins a chat or a completion. Use stream.reply() or job.get().")
        if chunk.restarted:
            gatherer = Gatherer()
        else:
            gatherer.add(chunk.model_dump(exclude_unset=True))
    return typed_reply(gatherer.reply())


def typed_reply(reply: dict[str, Any]) -> ChatReply | CompletionReply:
    if not reply["choices"]:
        raise StreamInterrupted("There is no chunk to make a reply from")
    return typed(ChatReply, reply) if "message" in reply["choices"][0] else typed(CompletionReply, reply)


class StreamFormat:
    """How a route's streams are asked for, read, and written again by the gateway. As it is, it suits a chat."""

    end = b"data: [DONE]\n\n"

    def request(self, body: Body) -> Body:
        """Turn a request into one for a stream that ends with its counts of tokens, by which it is charged."""
        return body | {"stream": True, "stream_options": (body.get("stream_options") or {}) | {"include_usage": True}}

    def shows_usage(self, body: Body) -> bool:
        """Return whether the caller has asked for a chunk that has only the counts of tokens."""
        return bool((body.get("stream_options") or {}).get("include_usage"))

    def reader(self, answers: int) -> StreamReader:
        return ChunkReader(answers)

    def gatherer(self, *, splits_reasoning: bool = True) -> ReplyGatherer:
        return AnswerGatherer() if splits_reasoning else Gatherer()

    def as_events(self, reply: dict[str, Any]) -> list[Event]:
        """Return a whole reply as the events of a stream."""
        if not all(isinstance(choice, dict) for choice in reply["choices"]):
            raise errors.UnexpectedFormat("The reply has a bad field 'choices'", 200, reply)
        choices = [
            {"index": index} | {"delta" if name == "message" else name: value for name, value in choice.items()}
            for index, choice in enumerate(reply["choices"])
        ]
        for choice in choices:
            if isinstance(delta := choice.get("delta"), dict):
                choice["delta"] = dict(flattened(delta))
        return [reply | {"choices": choices}]

    def frame(self, event: Event) -> bytes:
        return b"data: %s\n\n" % strict_json.dumps(event, separators=(",", ":")).encode()

    def is_last(self, event: Event) -> bool:
        """Return whether this is the event after which a reader may hang up, in a format that has no `end`."""
        return False

    def error_event(self, body: dict[str, Any], last: Event) -> Event:
        """Return the event that ends a stream with an error, after the event `last`."""
        return body


def has_content(event: Event) -> bool:
    """Return whether an event has more than the counts of tokens, which only a caller who asked for them expects."""
    return bool(event.get("choices", True) or event.get("restarted"))


def event_of(value: Any) -> Event:
    """Return the event for a text or another JSON value of a task's own. A text reads like a chat's answer."""
    return {"choices": [{"delta": {"content": value}}]} if isinstance(value, str) else {"data": value}
