"""Deciding whether a reply holds an answer that a person could use. Every way in asks here."""

import json
import math
import re
from typing import Any

from forebay import errors, strict_json
from forebay.humanize import counted
from forebay.protocol.reasoning import CLOSING, flattened, in_usual_tags, reasoning_of, split
from forebay.protocol.replies import unpack_vector
from forebay.protocol.requests import Body
from forebay.protocol.routes import CHAT, COMPLETE, EMBED, Route
from forebay.protocol.structured import allowed_texts, asks_for_json

Json = dict[str, Any]

_COMPLETION_TOKENS = 16
"""The limit of a completion that names none, by OpenAI's API."""
_OTHER_OUTPUT = ("tool_calls", "function_call", "audio")
_SCORES = ("logprobs", "prompt_logprobs", "token_ids")
_CUT_BY_THE_SERVER = ("repetition", "model_length", "max_tokens")
_VISIBLE = re.compile(r"[^\s\0\u200b-\u200d\ufeff]")
_LONGEST_QUOTE = 200
_RETRY_TEMPERATURE = 0.4
"""At 0 a model would give the same answer again."""


class _Unusable(Exception):
    def __init__(self, kind: type[errors.InferenceError], reason: str) -> None:
        super().__init__(kind, reason)


def usable(route: Route, request: Body, reply: Json) -> Json:
    """Return the reply with each answer as plain text, and its thoughts in `reasoning`. Raises InvalidOutput."""
    check_shape(route, request, reply)
    if route not in (CHAT, COMPLETE):
        return reply
    if (count := len(reply["choices"])) < (asked := _count_asked(route, request)):
        raise errors.InvalidOutput(f"The reply has {count} of the {asked} answers that were asked for", 200, reply)
    choices = []
    for number, choice in enumerate(_in_order(reply["choices"]), 1):
        try:
            choices.append(_usable_choice(route, request, reply, choice))
        except _Unusable as unusable:
            kind, reason = unusable.args
            raise kind(reason if count == 1 else f"{reason} (choice {number} of {count})", 200, reply) from None
    return reply | {"choices": choices}


def check_shape(route: Route, request: Body, reply: Json) -> None:
    """Raise a ResponseError if no client could read the reply: it has no choices, or a vector that is not one."""
    if not route.needs_engine:
        return
    items = reply[route.answer_field]
    if not items:
        raise errors.EmptyOutput(f"The reply has no {'vectors' if route is EMBED else 'choices'}", 200, reply)
    if not all(isinstance(item, dict) for item in items):
        raise errors.UnexpectedFormat(f"The reply has a bad field {route.answer_field!r}", 200, reply)
    if route is EMBED:
        _check_vectors(request, reply)
    elif not all(isinstance(_text_of(flattened(_message_of(route, each))), str | None) for each in items):
        raise errors.UnexpectedFormat("The reply has a choice whose text is no text", 200, reply)


def check_for_any_client(route: Route, request: Body, reply: Json) -> None:
    """Raise only for a reply with nothing in it. A refusal or a cut-off answer is for its reader to judge."""
    check_shape(route, request, reply)
    if route is not EMBED and all(_is_blank(route, choice) for choice in reply["choices"]):
        usable(route, request, reply)


def texts_of(reply: Json) -> list[str]:
    """Return the texts of a usable reply, without those of the choices that call tools."""
    messages = (choice.get("message") or choice for choice in reply["choices"])
    return [_text_of(message) or "" for message in messages if not message.get("tool_calls")]


def raw_text_of(reply: Json) -> str | None:
    """Return the first choice's text as the server sent it, for showing a chat's reply that could not be used."""
    first = next(iter(reply["choices"]), None)
    text = _text_of(flattened(_message_of(CHAT, first))) if isinstance(first, dict) else None
    return text if isinstance(text, str) else None


def own_limit(route: Route, request: Body) -> int | None:
    """Return the number of tokens that the request itself allows an answer."""
    for name in ("max_completion_tokens", "max_tokens"):
        if isinstance(request.get(name), int):
            return int(request[name])
    return _COMPLETION_TOKENS if route is COMPLETE and "max_tokens" not in request else None


def count_cut_off(reply: Json) -> int:
    """Return how many of the reply's choices a limit on tokens has cut off."""
    return sum(choice.get("finish_reason") == "length" for choice in reply.get("choices") or ())


def asked_again(request: Body, complaint: str) -> Body:
    """Return the request with the reason why its last answer could not be used, where it has messages to take that."""
    if isinstance(temperature := request.get("temperature"), int | float):
        request = request | {"temperature": max(temperature, _RETRY_TEMPERATURE)}
    *earlier, last = request.get("messages") or [{}]
    if last.get("role") != "user":
        return request
    note, content = f"An earlier answer could not be used: {complaint}", last.get("content") or ""
    content = [*content, {"type": "text", "text": note}] if isinstance(content, list) else f"{content}\n{note}"
    return request | {"messages": [*earlier, last | {"content": content}]}


def _count_asked(route: Route, request: Body) -> int:
    return route.count_inputs(request) * (request["n"] if isinstance(request.get("n"), int) else 1)


def _usable_choice(route: Route, request: Body, reply: Json, choice: Json) -> Json:
    message = _with_thoughts_apart(request, flattened(_message_of(route, choice)))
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
                message = message | {"content" if route is CHAT else "text": constrained}
        elif has_thoughts:
            raise _Unusable(errors.EmptyOutput, "The reply has no answer: all of its text is in `reasoning`")
        elif not _has_other_output(request, reply, choice, message):
            raise _Unusable(errors.EmptyOutput, "The reply has no text")
    except _Unusable:
        if limit is None:
            raise
        when = "while the model was still reasoning" if has_thoughts and not text.strip() else "before it was usable"
        raise _Unusable(errors.TruncatedOutput, f"The answer was cut off at max_tokens ({limit:,}) {when}") from None
    return choice | {"message": message} if route is CHAT else message


def _limit_that_cut(route: Route, request: Body, reply: Json) -> int:
    """Return the request's own limit, or raise if the answer ended short of it. vLLM lowers a limit without a word."""
    limit, usage = own_limit(route, request), reply.get("usage")
    tokens = usage.get("completion_tokens") if isinstance(usage, dict) else None
    # Some servers count one token fewer than they allow.
    if limit is not None and not (isinstance(tokens, int) and 0 < tokens < (limit - 1) * count_cut_off(reply)):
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
    message = flattened(_message_of(route, choice))
    said = _text_of(message) or reasoning_of(message) or message.get("refusal")
    has_reason = choice.get("finish_reason") in ("length", "content_filter") or choice.get("stop_reason")
    return not (said or has_reason or any(map(message.get, _OTHER_OUTPUT)) or any(map(choice.get, _SCORES)))


def _check_vectors(request: Body, reply: Json) -> None:
    items = reply["data"] = _in_order(reply["data"])
    if len(items) != (asked := EMBED.count_inputs(request)):
        raise errors.InvalidVector(
            f"The reply has {counted(len(items), 'vector')} for {counted(asked, 'input')}", 200, reply
        )
    for number, item in enumerate(items, 1):
        if not _is_finite(item.get("embedding"), request):
            which = f"Vector {number}" if len(items) > 1 else "The vector"
            raise errors.InvalidVector(f"{which} is empty, or holds NaN, null or an infinite number", 200, reply)


def _is_finite(vector: Any, request: Body) -> bool:
    try:
        numbers = unpack_vector(vector, request.get("embed_dtype"), request.get("endianness"))
        return isinstance(numbers, list) and bool(numbers) and math.isfinite(sum(numbers))
    except errors.InvalidParameters:
        # Its type is one that only the caller can decode.
        return bool(vector)
    except (errors.UnexpectedFormat, TypeError, OverflowError):
        return False


def _in_order(items: list[Json]) -> list[Json]:
    is_numbered = len(items) > 1 and all(isinstance(item.get("index"), int) for item in items)
    return sorted(items, key=lambda item: item["index"]) if is_numbered else items


def _message_of(route: Route, choice: Json) -> Json:
    message = choice.get("message") if route is CHAT else choice
    return message if isinstance(message, dict) else {}


def _text_of(message: Json) -> Any:
    return message["content"] if "content" in message else message.get("text")
