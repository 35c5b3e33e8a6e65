"""OpenAI's Responses API: its requests, its replies and its streams."""

import itertools
import uuid
from collections.abc import Iterator
from typing import Any

from pydantic import Field

from forebay import errors
from forebay.protocol.chunks import CUT_SHORT, Event
from forebay.protocol.errors import error_from_event
from forebay.protocol.events import EventFormat, EventReader
from forebay.protocol.prompts import as_dict, as_list, as_text
from forebay.protocol.requests import Body, Request, renamed
from forebay.protocol.routes.base import Json, TokenCounts, count_at
from forebay.protocol.routes.like_chat import SHARED_FIELDS, LikeChatReply, LikeChatRoute, chat_message, texts_in

LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_CHAT_NAMES = {"max_completion_tokens": "max_output_tokens", "max_tokens": "max_output_tokens"}
_STATEFUL = {
    "background": "it is for a live request to the gateway. A job is durable already",
    "previous_response_id": "only a live request to the gateway can name one. Put the conversation in 'input'",
    "conversation": "no server keeps one, and it would be ignored. At the gateway, use previous_response_id",
}
_REASONS = {"completed": "stop", "incomplete": "length", "cancelled": "abort"}


class ResponseRequest(Request):
    """The body of `/v1/responses`."""

    content_field = "input"

    input: str | list[dict[str, Any]] = Field(min_length=1)
    instructions: str | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    text: dict[str, Any] | None = None
    store: bool | None = None

    @classmethod
    def _with_whole_messages(cls, body: Body) -> Body:
        return super()._with_whole_messages(renamed(body, {"system": "instructions"}))

    @classmethod
    def _in_own_terms(cls, body: Body) -> Body:
        for name, advice in _STATEFUL.items():
            if body.get(name):
                raise errors.InvalidParameters(f"Bad request field {name!r}: {advice}")
        # A server that may store keeps each response in its memory for ever, where anyone can read it.
        body = {"store": False} | renamed(body, _CHAT_NAMES)
        if wanted := as_dict(body.pop("response_format", None)):
            kind = {"type": wanted.get("type")} | as_dict(wanted.get("json_schema"))
            body["text"] = as_dict(body.get("text")) | {"format": kind}
        return body


class ResponseReply(LikeChatReply):
    id: str | None = None
    status: str | None = None
    output: list[dict[str, Any]]

    def _message(self) -> Json:
        return _message_in(self.output)


class ResponseRoute(LikeChatRoute):
    can_store = True
    _limit_field = "max_output_tokens"

    def as_chat(self, body: Body) -> Body:
        messages = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
        # One turn of the model's can be several items, which a chat template lays out as one message.
        for role, turn in itertools.groupby(map(_said_in, as_list(body.get("input"))), key=lambda said: said[0]):
            contents = [as_list(content) for _, content in turn]
            contents = [list(itertools.chain(*contents))] if role == "assistant" else contents
            messages += [{"role": role, "content": content} for content in contents]
        wanted = as_dict(as_dict(body.get("text")).get("format"))
        return {name: body[name] for name in (*SHARED_FIELDS, "tool_choice") if name in body} | {
            "messages": messages,
            "max_tokens": self.max_tokens(body),
            "response_format": {"type": wanted.get("type"), "json_schema": wanted},
        }

    def usage(self, reply: Any) -> TokenCounts:
        usage = as_dict(reply).get("usage")
        return TokenCounts(
            prompt := count_at(usage, "input_tokens"),
            count_at(usage, "output_tokens"),
            min(count_at(usage, "input_tokens_details", "cached_tokens"), prompt),
            count_at(usage, "output_tokens_details", "reasoning_tokens"),
        )

    def finish_reasons(self, reply: Json) -> list[Any]:
        return [_finish_reason(reply)]

    def _message_of(self, reply: Json) -> Json:
        return _message_in(reply["output"])

    def _with_text(self, reply: Json, text: str, thoughts: str) -> Json:
        output = reply["output"]
        first = next(item for item in output if item.get("type") == "message")
        said = [first | {"content": [{"type": "output_text", "text": text, "annotations": []}]}]
        if thoughts:
            content = [{"type": "reasoning_text", "text": thoughts}]
            said.insert(0, {"type": "reasoning", "id": f"rs_{uuid.uuid4().hex}", "summary": [], "content": content})
        kept = (said if item is first else [] if item.get("type") == "message" else [item] for item in output)
        return reply | {"output": list(itertools.chain(*kept))}

    def _has_other_output(self, reply: Json) -> bool:
        return any(as_dict(item).get("type") == "custom_tool_call" for item in reply["output"])


class _ResponseReader(EventReader):
    _opening = ("response.created", "response.queued", "response.in_progress")

    def _note(self, kind: str, event: Event) -> None:
        if kind not in LAST_EVENTS:
            return
        response = as_dict(event.get("response"))
        if kind == "response.failed":
            raise error_from_event({"error": response.get("error") or "The response has failed"})
        if not isinstance(response.get("output"), list):
            raise errors.MalformedSse("The last event in the stream has no response", 200, event)
        if _finish_reason(response) in CUT_SHORT:
            raise errors.StreamInterrupted("The server gave the answer up", 200, event)
        self.summary, self.is_done = response, True


class _ResponseGatherer:
    """Keeps the response of the last event, which has it whole."""

    def __init__(self) -> None:
        self._response: Json = {"output": []}

    def add(self, event: Event) -> None:
        if event["type"] in LAST_EVENTS:
            self._response = event["response"]

    def reply(self) -> Json:
        return self._response


class ResponseStream(EventFormat):
    def reader(self, answers: int) -> EventReader:
        return _ResponseReader()

    def gatherer(self, *, splits_reasoning: bool = True) -> _ResponseGatherer:
        return _ResponseGatherer()

    def as_events(self, reply: Json) -> list[Event]:
        _message_in(reply["output"])
        begun: Json = reply | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
        events: list[Event] = [{"type": f"response.{kind}", "response": begun} for kind in ("created", "in_progress")]
        for index, item in enumerate(reply["output"]):
            events += [event | {"output_index": index} for event in _events_of(item)]
        events.append({"type": "response.completed", "response": reply})
        return [event | {"sequence_number": number} for number, event in enumerate(events)]

    def is_last(self, event: Event) -> bool:
        return event["type"] in LAST_EVENTS

    def error_event(self, body: Json, last: Event) -> Event:
        # The event is flat, but OpenAI's SDK raises only for one that has `error`.
        flat: Json = body["error"]
        return flat | body | {"type": "error", "sequence_number": count_at(last, "sequence_number") + 1}


def _said_in(item: Any) -> tuple[Any, Any]:
    """Return the role and the content of an item of the input."""
    if not isinstance(item, dict):
        return "user", item
    if item.get("role") or item.get("content"):
        return item.get("role") or "assistant", item.get("content")
    if "output" in item:
        return "tool", item["output"]
    return "assistant", as_text({name: value for name, value in item.items() if value and not name.endswith("id")})


def _finish_reason(response: Json) -> str:
    if as_dict(response.get("incomplete_details")).get("reason") == "content_filter":
        return "content_filter"
    reason = _REASONS.get(str(response.get("status") or "completed"), "error")
    has_calls = any(as_dict(item).get("type") == "function_call" for item in as_list(response.get("output")))
    return "tool_calls" if reason == "stop" and has_calls else reason


def _message_in(output: list[Any]) -> Json:
    texts, thoughts, refusals, calls = [], [], [], []
    for item in output:
        if not isinstance(item, dict):
            raise errors.UnexpectedFormat("The reply has a bad field 'output'", 200)
        if (kind := item.get("type")) == "message":
            texts += texts_in(item.get("content"), "output_text")
            refusals += texts_in(item["content"], "refusal", "refusal")
        elif kind == "reasoning":
            thoughts += texts_in(item.get("content") or [], "reasoning_text")
        elif kind == "function_call":
            calls.append((item.get("call_id"), item.get("name"), item.get("arguments")))
    return chat_message(texts, thoughts, calls) | ({"refusal": "".join(refusals)} if refusals else {})


def _events_of(item: Json) -> Iterator[Event]:
    named, kind = {"item_id": item.get("id")}, item.get("type")
    is_text = kind in ("message", "reasoning")
    empty: Json = {"content": []} if is_text else {"arguments": ""} if kind == "function_call" else {}
    yield {"type": "response.output_item.added", "item": item | empty | {"status": "in_progress"}}
    if kind == "function_call":
        yield named | {"type": "response.function_call_arguments.delta", "delta": item.get("arguments")}
        done = {"name": item.get("name"), "arguments": item.get("arguments")}
        yield named | done | {"type": "response.function_call_arguments.done"}
    for index, part in enumerate(item.get("content") or () if is_text else ()):
        place, has_text = named | {"content_index": index}, part.get("type") in ("output_text", "reasoning_text")
        yield place | {"type": "response.content_part.added", "part": part | ({"text": ""} if has_text else {})}
        if has_text:
            yield place | {"type": f"response.{part['type']}.delta", "delta": part.get("text"), "logprobs": []}
            yield place | {"type": f"response.{part['type']}.done", "text": part.get("text"), "logprobs": []}
        yield place | {"type": "response.content_part.done", "part": part}
    yield {"type": "response.output_item.done", "item": item}
