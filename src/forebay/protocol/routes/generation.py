"""The routes that generate text, and deciding whether their reply holds an answer that a person could use."""

import json
import re
from dataclasses import dataclass
from typing import Any

from forebay import errors, strict_json
from forebay.protocol.reasoning import CLOSING, flattened, in_usual_tags, reasoning_of, split
from forebay.protocol.requests import Body
from forebay.protocol.routes.base import LARGEST_SIZE, Json, Route
from forebay.protocol.structured import allowed_texts, asks_for_json

_OTHER_OUTPUT = ("tool_calls", "function_call", "audio")
_SCORES = ("logprobs", "prompt_logprobs", "token_ids")
_CUT_BY_THE_SERVER = ("repetition", "model_length", "max_tokens")
_VISIBLE = re.compile(r"[^\s\0\u200b-\u200d\ufeff]")
_LONGEST_QUOTE = 200


class _Unusable(Exception):
    def __init__(self, kind: type[errors.InferenceError], reason: str) -> None:
        super().__init__(kind, reason)


@dataclass(frozen=True, eq=False)
class GenerationRoute(Route):
    """A route whose reply is a list of choices. A chat's choice holds a message, and a completion's is its own."""

    default_max_tokens: int | None = None
    """The limit that the API gives a request that names none."""

    generates = True

    def max_tokens(self, body: Body) -> int | None:
        for name in ("max_completion_tokens", "max_tokens"):
            if isinstance(body.get(name), int):
                return int(body[name])
        return None if "max_tokens" in body else self.default_max_tokens

    def max_output(self, body: Body) -> int:
        limit = body.get("max_completion_tokens") or body.get("max_tokens")
        is_limited = isinstance(limit, int) and limit > 0
        return min(limit * self.count_answers(body), LARGEST_SIZE) if limit and is_limited else LARGEST_SIZE

    def recognizes(self, reply: Json) -> bool:
        first = next(iter(reply["choices"]), None) if super().recognizes(reply) else False
        return first is not False and self.takes_messages == bool(isinstance(first, dict) and first.get("message"))

    def finish_reasons(self, reply: Json) -> list[Any]:
        return [choice.get("finish_reason") for choice in reply.get("choices") or () if isinstance(choice, dict)]

    def check_shape(self, request: Body, reply: Json) -> None:
        for choice in self._items(reply, "choices"):
            if not isinstance(_text_of(_message_of(self, choice)), str | None):
                raise errors.UnexpectedFormat("The reply has a choice whose text is no text", 200, reply)

    def check_not_empty(self, request: Body, reply: Json) -> None:
        self.check_shape(request, reply)
        if all(_is_blank(self, choice) for choice in reply["choices"]):
            self.usable(request, reply)

    def usable(self, request: Body, reply: Json) -> Json:
        """Return the reply with each answer as plain text, and the model's reasoning in `reasoning`."""
        self.check_shape(request, reply)
        if (count := len(reply["choices"])) < (asked := self.count_answers(request)):
            raise errors.InvalidOutput(f"The reply has {count} of the {asked} answers that were asked for", 200, reply)
        choices = []
        for number, choice in enumerate(self._items(reply, "choices"), 1):
            try:
                choices.append(_usable_choice(self, request, reply, choice))
            except _Unusable as unusable:
                kind, reason = unusable.args
                raise kind(reason if count == 1 else f"{reason} (choice {number} of {count})", 200, reply) from None
        return reply | {"choices": choices}

    def answers(self, reply: Json) -> list[Json]:
        messages = (choice.get("message") or choice for choice in reply["choices"])
        return [each if "content" in each else {"content": each.get("text"), **each} for each in messages]

    def raw_text(self, reply: Json) -> str | None:
        """Return the first choice's text as the server sent it, to show a reply that could not be used."""
        first = next(iter(reply["choices"]), None)
        text = _text_of(_message_of(self, first)) if isinstance(first, dict) else None
        return text if isinstance(text, str) else None


def _usable_choice(route: Route, request: Body, reply: Json, choice: Json) -> Json:
    message = _with_thoughts_apart(request, _message_of(route, choice))
    text, has_thoughts = _text_of(message) or "", bool(reasoning_of(message).strip())
    if refusal := message.get("refusal"):
        raise _Unusable(errors.RefusedOutput, f"The model refused: {str(refusal)[:_LONGEST_QUOTE]}")
    if choice.get("finish_reason") == "content_filter":
        raise _Unusable(errors.RefusedOutput, "The server's content filter held the answer back (content_filter)")
    if (reason := choice.get("finish_reason")) in _CUT_BY_THE_SERVER:
        raise _Unusable(errors.TruncatedOutput, f"The server cut the answer off ({reason})")
    limit = _limit_that_cut(route, request, reply) if choice.get("finish_reason") == "length" else None
    try:
        if message.get("tool_calls"):
            _check_tool_calls(request, message["tool_calls"])
        elif request.get("tool_choice") == "required":
            raise _Unusable(errors.InvalidOutput, "The reply calls no tool, though tool_choice requires it")
        elif _VISIBLE.search(text):
            if (constrained := _constrained(request, text)) != text:
                message = message | {"content" if route.takes_messages else "text": constrained}
        elif has_thoughts:
            raise _Unusable(errors.EmptyOutput, "The reply has no answer: all of its text is in `reasoning`")
        elif not _has_other_output(request, reply, choice, message):
            raise _Unusable(errors.EmptyOutput, "The reply has no text")
    except _Unusable:
        if limit is None:
            raise
        when = "while the model was still reasoning" if has_thoughts and not text.strip() else "before it was usable"
        raise _Unusable(errors.TruncatedOutput, f"The answer was cut off at max_tokens ({limit:,}) {when}") from None
    return choice | {"message": message} if route.takes_messages else message


def _limit_that_cut(route: Route, request: Body, reply: Json) -> int:
    """Return the request's own limit, or raise if the answer ended short of it. vLLM lowers a limit without a word."""
    limit, usage = route.max_tokens(request), reply.get("usage")
    tokens = usage.get("completion_tokens") if isinstance(usage, dict) else None
    # Some servers count one token fewer than they allow.
    cut_off = route.finish_reasons(reply).count("length")
    if limit is not None and not (isinstance(tokens, int) and 0 < tokens < (limit - 1) * cut_off):
        return limit
    after = f" after {tokens:,} tokens" if isinstance(tokens, int) else ""
    raise _Unusable(
        errors.TruncatedOutput, f"The answer was cut off{after} by the end of the context, or the server's own limit"
    )


def _with_thoughts_apart(request: Body, message: Json) -> Json:
    text = _text_of(message) or ""
    text = in_usual_tags(text)
    if "think>" not in text or request.get("echo"):
        return message
    # A closing tag alone is only text if the server has parsed the thoughts, or if the prompt or the JSON quotes it.
    is_text = reasoning_of(message) or _quotes_the_tag(request) or _json_fault(text) is None
    if (parts := split(text, may_start_inside=not is_text)) is None:
        return message
    reasoning = reasoning_of(message) + parts[0]
    return message | {"content" if "content" in message else "text": parts[1], "reasoning": reasoning or None}


def _quotes_the_tag(request: Body) -> bool:
    asked = [each for each in request.get("messages") or () if each.get("role") != "assistant"]
    return CLOSING in str(asked or request.get("prompt"))


def _constrained(request: Body, text: str) -> str:
    """Return the text as its constraint has it. A server that ignores one lets the model put JSON in a code block."""
    if (allowed := allowed_texts(request)) and text not in allowed and text.strip() not in allowed:
        raise _Unusable(errors.InvalidOutput, f"The answer is none of the choices: {text[:_LONGEST_QUOTE]!r}")
    if not asks_for_json(request):
        return text
    if (bare := text.strip()).startswith("```") and bare.endswith("```"):
        text = bare[3:-3].removeprefix("json").strip()
    if fault := _json_fault(text):
        raise _Unusable(errors.InvalidOutput, f"The answer is not JSON: {fault}")
    return text


def _check_tool_calls(request: Body, calls: Any) -> None:
    if asks_for_json(request) and not request.get("tools"):
        raise _Unusable(errors.InvalidOutput, "The reply calls a tool that was not offered, in place of the JSON")
    for call in calls if isinstance(calls, list) else [None]:
        if not isinstance(call, dict):
            raise _Unusable(errors.UnexpectedFormat, "The reply has a bad field 'tool_calls'")
        function = call.get("function")
        if isinstance(function, dict) and not function.get("name"):
            raise _Unusable(errors.InvalidOutput, "A tool call names no tool")
        arguments = function.get("arguments") if isinstance(function, dict) else None
        if arguments and isinstance(arguments, str) and (fault := _json_fault(arguments)):
            raise _Unusable(errors.InvalidOutput, f"The arguments of a tool call are not JSON: {fault}")


def _json_fault(text: str) -> str | None:
    try:
        json.loads(text, parse_float=strict_json.finite, parse_constant=strict_json.finite)
    except (ValueError, RecursionError) as error:
        return str(error)
    return None


def _has_other_output(request: Body, reply: Json, choice: Json, message: Json) -> bool:
    """Return whether something stands for the text. A request that scores tokens may well get only a space."""
    if any(map(message.get, _OTHER_OUTPUT)):
        return True
    scores = choice.get("logprobs") or choice.get("token_ids")
    is_scoring = choice.get("finish_reason") == "length" or request.get("detokenize") is False
    return bool((scores and is_scoring) or choice.get("prompt_logprobs") or reply.get("prompt_logprobs"))


def _is_blank(route: Route, choice: Json) -> bool:
    message = _message_of(route, choice)
    said = _text_of(message) or reasoning_of(message) or message.get("refusal")
    has_reason = choice.get("finish_reason") in ("length", "content_filter") or choice.get("stop_reason")
    return not (said or has_reason or any(map(message.get, _OTHER_OUTPUT)) or any(map(choice.get, _SCORES)))


def _message_of(route: Route, choice: Json) -> Json:
    message = choice.get("message") if route.takes_messages else choice
    return flattened(message) if isinstance(message, dict) else {}


def _text_of(message: Json) -> Any:
    return message["content"] if "content" in message else message.get("text")
