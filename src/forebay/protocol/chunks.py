"""The chunks of a streamed answer, and how to tell that none is missing."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import Field
from pydantic_core import from_json

from forebay import errors
from forebay.errors import StreamInterrupted
from forebay.protocol.errors import error_from_event
from forebay.protocol.reasoning import flattened
from forebay.protocol.replies import ChatReply, CompletionReply, Message, Open, Usage, in_strict_json, typed
from forebay.protocol.sse import SseReader

Event = dict[str, Any]
"""A chunk as the server sent it."""

CUT_SHORT = ("abort", "error")

_GROWING_TEXTS = frozenset(("content", "reasoning", "reasoning_content", "refusal", "text", "arguments"))


class ChunkChoice(Open):
    index: int = 0
    delta: Message | None = None
    """Set in a chat, where a completion has `text`."""
    text: str | None = None
    finish_reason: str | None = None
    logprobs: dict[str, Any] | None = None


class Chunk(Open):
    """`text`, `reasoning` and `finish_reason` are those of the first choice. With `n`, read `choices`."""

    choices: list[ChunkChoice] = Field(default_factory=list)
    usage: Usage | None = None
    restarted: bool = False
    """Only from a job: all that came before is void, and the answer starts again."""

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
        """A generator, so that the events in front of an error still get out."""
        for data in self._sse.feed(piece):
            if self.is_done or not data or data.isspace():
                continue
            if data.startswith(b"[DONE]"):
                self.is_done = True
            else:
                yield self._read(data)

    def end(self) -> None:
        """The body is over. Some servers send no [DONE], and then each choice has to have said that it is whole."""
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


def as_event(reply: dict[str, Any]) -> Event:
    """A whole reply as a stream of one chunk."""
    choices = [
        {"index": index} | {"delta" if name == "message" else name: value for name, value in choice.items()}
        for index, choice in enumerate(reply["choices"])
    ]
    for choice in choices:
        if isinstance(delta := choice.get("delta"), dict):
            choice["delta"] = dict(flattened(delta))
    return reply | {"choices": choices}


class _Text(list[str]):
    """The parts of a text, which are joined once at the end."""


class Gatherer:
    def __init__(self) -> None:
        self._head: Event = {}
        self._choices: dict[int, Event] = {}

    def add(self, event: Event) -> None:
        for name, value in event.items():
            if value is not None or name not in self._head:
                self._head[name] = value
        for choice in event.get("choices", ()):
            _merge(self._choices.setdefault(choice.get("index", 0), {}), choice)

    def reply(self) -> dict[str, Any]:
        choices = [_finished(self._choices[index]) for index in sorted(self._choices)]
        reply = self._head | {"choices": choices}
        if any("delta" in choice for choice in choices):
            reply["object"] = "chat.completion"
            for choice in choices:
                choice["message"] = {"role": "assistant", "content": None} | (choice.pop("delta", None) or {})
        return reply


def gather(chunks: Iterable[Chunk]) -> ChatReply | CompletionReply:
    """One reply from the chunks of a stream, with its reasoning, tool calls and log probabilities."""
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


def _merge(into: dict[Any, Any], part: Event) -> None:
    """It copies what it keeps, since the caller may still hold `part`."""
    for name, value in part.items():
        known = into.get(name)
        if name == "tool_calls" and isinstance(value, list):
            _merge_calls(_slot(into, name, _Calls), value)
        elif isinstance(value, str) and name in _GROWING_TEXTS:
            _slot(into, name, _Text).append(value)
        elif isinstance(value, dict):
            _merge(_slot(into, name, dict), value)
        elif isinstance(value, list):
            _slot(into, name, list).extend(value)
        elif value not in (None, "") or known is None:
            into[name] = value


class _Calls(dict[Any, Event]):
    """Tool calls by their index, since the chunks of several can alternate."""


def _merge_calls(calls: _Calls, parts: list[Any]) -> None:
    for part in parts:
        if isinstance(part, dict):
            index = part.get("index")
            if not isinstance(index, int):
                # Without an index, an id opens a call and a part with none goes on with the last.
                index = len(calls) if part.get("id") else max(len(calls) - 1, 0)
            _merge(calls.setdefault(index, {}), {name: value for name, value in part.items() if name != "index"})


def _slot(table: dict[Any, Any], name: str, kind: type) -> Any:
    if type(table.get(name)) is not kind:
        table[name] = kind()
    return table[name]


def _finished(value: Any) -> Any:
    if isinstance(value, _Text):
        return "".join(value)
    if isinstance(value, _Calls):
        calls = [_finished(value[index]) for index in sorted(value)]
        for call in calls:
            if isinstance(call.get("function"), dict) and call["function"].get("arguments") is None:
                call["function"]["arguments"] = ""
        return calls
    return {name: _finished(item) for name, item in value.items()} if isinstance(value, dict) else value
