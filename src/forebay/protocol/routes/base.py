"""What Forebay needs to know of any route: how to measure and send a request, and how to read and check a reply."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from forebay import errors, strict_json
from forebay.protocol.chunks import StreamFormat
from forebay.protocol.prompts import PromptPart, as_text, content_parts, template_parts
from forebay.protocol.replies import Reply, in_strict_json
from forebay.protocol.requests import Body, Request

Json = dict[str, Any]

LARGEST_SIZE = 10**9
"""Counts of tokens and sequences stop here, which also stands for no limit."""
_WRITTEN = ("content", "reasoning", "reasoning_content", "tool_calls")


class TokenCounts(NamedTuple):
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    reasoning_tokens: int


@dataclass(frozen=True, eq=False)
class Route:
    """One path of a server's API. As it is, this class suits the tokenizer's routes, whose replies need no checks."""

    name: str
    path: str
    request: type[Request]
    reply: type[Reply]
    answer_field: str
    """The field without which a reply is no answer."""
    answer_type: type = list
    canary: Body = field(default_factory=dict)
    """The smallest request that makes the engine work. It is empty for a route that needs no engine."""
    stream_format: StreamFormat | None = None
    summary: str = ""
    """What the gateway's API page says of the route."""
    span_name: str = ""
    operation: str | None = None
    """Its name in OpenTelemetry's conventions for generative AI."""
    aliases: tuple[str, ...] = ()
    """Other paths at which vLLM and the gateway serve it."""

    generates: ClassVar[bool] = False
    """Whether the model writes text, so that sampling options, constraints and schemas apply."""
    embeds: ClassVar[bool] = False
    """Whether its reply's `data` has an `embedding` for each `input`, so that requests can be packed into one."""
    can_store: ClassVar[bool] = False
    """Whether a reply can be kept, so that a later request can go on from it."""
    is_aborted_by_id: ClassVar[bool] = False
    """Whether vLLM, when a caller hangs up, ends all the requests that have that caller's X-Request-Id."""
    takes_audio: ClassVar[bool] = False
    """Whether its `file` is a recording. The body has that as a data URL, and is sent as a form."""

    @property
    def task_name(self) -> str:
        return f"forebay.{self.name}"

    @property
    def needs_engine(self) -> bool:
        return bool(self.canary)

    @property
    def inputs_field(self) -> str:
        """The field that has a list if the request has several inputs."""
        return self.request.content_field

    @property
    def takes_messages(self) -> bool:
        """Whether its prompt is one conversation."""
        return self.request.content_field == "messages"

    @property
    def can_stream(self) -> bool:
        return self.stream_format is not None

    @property
    def stream(self) -> StreamFormat:
        """The format of its streams, for a request that has been checked against `can_stream`."""
        assert self.stream_format is not None
        return self.stream_format

    def as_chat(self, body: Body) -> Body:
        """Return the request in the words of a chat, in order to measure it and judge its answer. It is never sent."""
        return body

    def prompt_parts(self, body: Body) -> Iterator[PromptPart]:
        """Yield all that the server reads as the prompt. `body` need not be valid."""
        body = self.as_chat(body)
        yield from content_parts(body, self.request.content_field)
        yield from template_parts(body)

    def media_tokens(self, part: Json) -> int | None:
        """Return the tokens of a part of the prompt that is no text, if the route can tell."""
        return None

    def repeated_characters(self, body: Body) -> int:
        """Return how much of the prompt's text the server reads again, beyond the once that `prompt_parts` has it."""
        return 0

    def has_prompt(self, body: Body) -> bool:
        return any(part != "" for part in content_parts(self.as_chat(body), self.request.content_field))

    def is_repeatable(self, body: Body) -> bool:
        """Return whether the request asks for no fresh sample. To vLLM and llama.cpp a seed of -1 is no seed."""
        temperature, seed = body.get("temperature"), body.get("seed")
        is_greedy = isinstance(temperature, int | float) and temperature is not False and temperature == 0
        return not (self.generates or temperature) or is_greedy or (type(seed) is int and seed >= 0)

    def count_inputs(self, body: Body) -> int:
        """Return how many prompts or inputs a request has. A list of messages or of token ids is one."""
        content = None if self.takes_messages else body.get(self.inputs_field)
        return len(content) if isinstance(content, list | tuple) and content and not isinstance(content[0], int) else 1

    def count_answers(self, body: Body) -> int:
        """Return how many answers a request asks for, over all its inputs."""
        return self.count_inputs(body) * (max(body["n"], 1) if isinstance(body.get("n"), int) else 1)

    def count_sequences(self, body: Body) -> int:
        """Return how many sequences the server runs for a request, which with `best_of` is more than it returns."""
        each = max((n for n in (body.get("n"), body.get("best_of")) if isinstance(n, int)), default=1)
        return min(self.count_inputs(body) * max(each, 1), LARGEST_SIZE)

    def max_output(self, body: Body) -> int:
        """Return the most tokens that a request can make the server generate."""
        return 0

    def max_tokens(self, body: Body) -> int | None:
        """Return the request's own limit on the tokens of one answer, if it has one."""
        return None

    def decode(self, content: bytes) -> Json | None:
        """Return the body of a 200, or None if it is no answer. A proxy can send a page or an error as a 200."""
        try:
            # Only Python's parser takes what servers should not send and do, such as NaN.
            body = strict_json.parsed(content) or json.loads(content, parse_constant=self._parse_constant)
        except (ValueError, RecursionError):
            return None
        return body if isinstance(body, dict) and isinstance(body.get(self.answer_field), self.answer_type) else None

    def recognizes(self, reply: Json) -> bool:
        return isinstance(reply.get(self.answer_field), self.answer_type)

    def skim(self, request: Body, content: bytes) -> Json | None:
        """Return a reply without its bulk, if its bytes are sure to pass the checks unchanged and can be stored so."""
        return None

    def usage(self, reply: Any) -> TokenCounts:
        """Return the tokens that a reply says it took, with 0 for each count that it lacks."""
        usage = reply.get("usage") if isinstance(reply, dict) else None
        return TokenCounts(
            prompt := count_at(usage, "prompt_tokens"),
            count_at(usage, "completion_tokens"),
            min(count_at(usage, "prompt_tokens_details", "cached_tokens"), prompt),
            count_at(usage, "completion_tokens_details", "reasoning_tokens"),
        )

    def written_characters(self, reply: Json) -> int:
        """Return the length of all that the model has written in a reply, which has not been checked."""
        with suppress(errors.ResponseError, LookupError, TypeError, AttributeError):
            answers = self.answers(reply) if self.generates else ()
            return sum(len(as_text(answer.get(name) or "")) for answer in answers for name in _WRITTEN)
        return 0

    def with_usage(self, request: Body, reply: Json) -> Json:
        """Return the reply with an estimate of its usage, on a route where the server gives none."""
        return reply

    def error_body(self, status: int, error: Json) -> Json:
        """Return the body of a refusal in this API's shape. `error` has the four fields of OpenAI's."""
        return {"error": error}

    def finish_reasons(self, reply: Json) -> list[Any]:
        """Return why each answer of the reply ended, in the words of a chat."""
        return []

    def check_shape(self, request: Body, reply: Json) -> None:
        """Raise a ResponseError if no client could read the reply."""

    def check_not_empty(self, request: Body, reply: Json) -> None:
        """Also raise for a reply with nothing in it. A refusal or a cut-off answer is left for its reader to judge."""
        self.check_shape(request, reply)

    def usable(self, request: Body, reply: Json) -> Json:
        """Return the reply in its plain form, or raise a ResponseError if a person could not use its answer."""
        self.check_shape(request, reply)
        return reply

    def answers(self, reply: Json) -> list[Json]:
        """Return each answer of a usable reply as a message, with its text or vector in `content`."""
        return []

    def texts(self, reply: Json) -> list[str]:
        """Return the generated texts of a usable reply, without those of the answers that call tools."""
        answers = self.answers(reply) if self.generates else ()
        return [answer.get("content") or "" for answer in answers if not answer.get("tool_calls")]

    def _parse_constant(self, constant: str) -> float | None:
        return in_strict_json(constant)

    def _items(self, reply: Json, noun: str) -> list[Json]:
        """Return the objects in the reply's `answer_field` in the order of their indexes. It raises if it has none."""
        items: list[Any] = reply[self.answer_field]
        if not items:
            raise errors.EmptyOutput(f"The reply has no {noun}", 200, reply)
        if not all(isinstance(item, dict) for item in items):
            raise errors.UnexpectedFormat(f"The reply has a bad field {self.answer_field!r}", 200, reply)
        is_numbered = len(items) > 1 and all(isinstance(item.get("index"), int) for item in items)
        if is_numbered and not self.generates and len({item["index"] for item in items}) < len(items):
            message = f"The reply has two {noun} with the same index, so it does not say which input each is for"
            raise errors.InvalidOutput(message, 200, reply)
        return sorted(items, key=lambda item: item["index"]) if is_numbered else items


def count_at(value: Any, *path: str) -> int:
    """Return the count at a path in a reply, or 0 if there is no sound one."""
    for step in path:
        value = value.get(step) if isinstance(value, dict) else None
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**40 else 0
