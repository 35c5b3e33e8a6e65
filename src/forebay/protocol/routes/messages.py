"""Anthropic's Messages API: its requests, its replies, its streams and the shape of its errors."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import Field

from forebay import errors, strict_json
from forebay.protocol.chunks import Event
from forebay.protocol.events import EventFormat, EventReader
from forebay.protocol.prompts import as_dict, as_list, as_text
from forebay.protocol.requests import Body, Request, renamed
from forebay.protocol.routes.base import Json, Route, TokenCounts, count_at
from forebay.protocol.routes.like_chat import SHARED_FIELDS, LikeChatReply, LikeChatRoute, chat_message, texts_in
from forebay.protocol.structured import has_constraint

_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "tool_use": "tool_calls",
    "refusal": "content_filter",
    "model_context_window_exceeded": "model_length",
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_GROWING = {"text": "text", "thinking": "thinking", "signature": "signature", "partial_json": "input"}
"""For each field of a delta, the field of its block that it adds to."""


class CountRequest(Request):
    """The body of `/v1/messages/count_tokens`."""

    content_field = "messages"
    _own_fields = ("system",)

    messages: list[dict[str, Any]] = Field(min_length=1)
    system: str | list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: dict[str, Any] | None = None


class MessageRequest(CountRequest):
    """The body of `/v1/messages`."""

    max_tokens: int
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: list[str] | None = None

    @classmethod
    def _in_own_terms(cls, body: Body) -> Body:
        wanted = as_dict(body.get("response_format"))
        if has_constraint(body) or wanted.get("type") not in (None, "text", "json_schema"):
            raise errors.InvalidParameters("The server would ignore this constraint. Messages takes a JSON Schema only")
        body = renamed(body | {"stop": list(as_list(body.get("stop"))) or None}, {"stop": "stop_sequences"})
        body.pop("response_format", None)
        if schema := as_dict(wanted.get("json_schema")).get("schema"):
            kind = {"type": "json_schema", "schema": schema}
            body["output_config"] = as_dict(body.get("output_config")) | {"format": kind}
        return body


class MessageReply(LikeChatReply):
    id: str | None = None
    content: list[dict[str, Any]]
    stop_reason: str | None = None

    def _message(self) -> Json:
        return _message_in(self.content)


class AnthropicRoute(Route):
    """A route whose errors have Anthropic's shape. They keep `code` and `param`, for which that has no other place."""

    def error_body(self, status: int, error: Json) -> Json:
        kind = _ERROR_TYPES.get(status) or ("api_error" if status >= 500 else "invalid_request_error")
        return {"type": "error", "error": error | {"type": kind}}


class MessageRoute(LikeChatRoute, AnthropicRoute):
    _limit_field = "max_tokens"

    def as_chat(self, body: Body) -> Body:
        turns = [{"role": "system", "content": body["system"]}] if body.get("system") else []
        turns += map(as_dict, as_list(body.get("messages")))
        wanted = as_dict(as_dict(body.get("output_config")).get("format"))
        return {name: body[name] for name in SHARED_FIELDS if name in body} | {
            "messages": [{"role": turn.get("role"), "content": list(_parts_in(turn.get("content")))} for turn in turns],
            "max_tokens": self.max_tokens(body),
            "tool_choice": "required" if as_dict(body.get("tool_choice")).get("type") == "any" else None,
            "response_format": {"type": wanted.get("type"), "json_schema": wanted},
        }

    def is_repeatable(self, body: Body) -> bool:
        # The route has no seed.
        return super().is_repeatable(body | {"seed": None})

    def recognizes(self, reply: Json) -> bool:
        return reply.get("type") == "message" and super().recognizes(reply)

    def usage(self, reply: Any) -> TokenCounts:
        usage = as_dict(reply).get("usage")
        # What was read from the cache, or written to it, is left out of `input_tokens`.
        cached, written = (count_at(usage, f"cache_{kind}_input_tokens") for kind in ("read", "creation"))
        return TokenCounts(
            count_at(usage, "input_tokens") + cached + written, count_at(usage, "output_tokens"), cached, 0
        )

    def finish_reasons(self, reply: Json) -> list[Any]:
        # vLLM gives no reason for an answer that it has given up.
        reason = str(reply.get("stop_reason") or "abort")
        return [_REASONS.get(reason, reason)]

    def _message_of(self, reply: Json) -> Json:
        return _message_in(reply["content"])

    def _with_text(self, reply: Json, text: str, thoughts: str) -> Json:
        before = [block for block in reply["content"] if block.get("type") == "thinking"]
        after = [block for block in reply["content"] if block.get("type") not in ("thinking", "text")]
        before += [{"type": "thinking", "thinking": thoughts, "signature": ""}] if thoughts else []
        return reply | {"content": [*before, {"type": "text", "text": text}, *after]}


class _MessageReader(EventReader):
    _opening = ("message_start",)

    def _note(self, kind: str, event: Event) -> None:
        self.summary = _head_after(self.summary, event)
        if kind.startswith("content_block") and not isinstance(event.get("index"), int):
            raise errors.MalformedSse("An event in the stream is for no block", 200, event)
        if kind == "message_stop":
            if not self.summary.get("stop_reason"):
                raise errors.StreamInterrupted("The server gave the answer up", 200, event)
            self.is_done = True


class _MessageGatherer:
    def __init__(self) -> None:
        self._head: Json = {}
        self._blocks: dict[int, Json] = {}
        self._pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)

    def add(self, event: Event) -> None:
        self._head = _head_after(self._head, event)
        if event["type"] == "content_block_start":
            self._blocks[event["index"]] = as_dict(event.get("content_block"))
        elif event["type"] == "content_block_delta":
            for name, piece in as_dict(event.get("delta")).items():
                if name in _GROWING and isinstance(piece, str) and piece:
                    self._pieces[event["index"], _GROWING[name]].append(piece)

    def reply(self) -> Json:
        blocks = {index: dict(block) for index, block in self._blocks.items()}
        for (index, name), pieces in self._pieces.items():
            block = blocks.setdefault(index, {"type": "text"})
            if name != "input":
                block[name] = as_text(block.get(name) or "") + "".join(pieces)
                continue
            # Arguments that are cut off stay text, by which they are seen to be no JSON.
            block[name] = "".join(pieces)
            with suppress(ValueError, RecursionError):
                block[name] = json.loads(block[name], parse_constant=strict_json.finite)
        return self._head | {"content": [blocks[index] for index in sorted(blocks)]}


class MessageStream(EventFormat):
    def reader(self, answers: int) -> EventReader:
        return _MessageReader()

    def gatherer(self, *, splits_reasoning: bool = True) -> _MessageGatherer:
        return _MessageGatherer()

    def is_last(self, event: Event) -> bool:
        return bool(event["type"] == "message_stop")

    def as_events(self, reply: Json) -> list[Event]:
        _message_in(reply["content"])
        ending = {name: reply.get(name) for name in ("stop_reason", "stop_sequence")}
        events: list[Event] = [{"type": "message_start", "message": reply | {"content": []} | dict.fromkeys(ending)}]
        for index, block in enumerate(reply["content"]):
            empty, deltas = _in_deltas(block)
            events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        return [
            *events,
            {"type": "message_delta", "delta": ending, "usage": reply.get("usage")},
            {"type": "message_stop"},
        ]


def _parts_in(content: Any, *, is_nested: bool = False) -> Iterator[Any]:
    """Yield a turn's blocks as the parts of a chat's message, in which all but an image is text."""
    for block in as_list(content):
        kind = block.get("type") if isinstance(block, dict) else "text"
        if kind == "tool_result" and not is_nested:
            yield from _parts_in(block.get("content"), is_nested=True)
        else:
            yield block if kind in ("text", "image") else as_text(block.get("thinking") or block.get("input") or block)


def _head_after(head: Json, event: Event) -> Json:
    """Return all of a reply but its content, as it is after an event."""
    if event["type"] == "message_start":
        return as_dict(event.get("message"))
    if event["type"] != "message_delta":
        return head
    counts = {name: count for name, count in as_dict(event.get("usage")).items() if count is not None}
    return head | as_dict(event.get("delta")) | {"usage": as_dict(head.get("usage")) | counts}


def _message_in(content: list[Any]) -> Json:
    texts, thoughts = texts_in(content, "text"), texts_in(content, "thinking", "thinking")
    uses = (block for block in content if block.get("type") == "tool_use")
    return chat_message(texts, thoughts, [(use.get("id"), use.get("name"), as_text(use.get("input"))) for use in uses])


def _in_deltas(block: Json) -> tuple[Json, list[Json]]:
    """Return a block's growing fields as they are at its start, and the deltas that fill them."""
    if block.get("type") == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": as_text(block.get("input"))}]
    names = [name for name in ("text", "thinking", "signature") if name in block]
    return dict.fromkeys(names, ""), [{"type": f"{name}_delta", name: block[name]} for name in names]
