"""Reads a request, and refuses it where vLLM would. It also answers the routes that need no engine."""

import hashlib
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forebay.protocol.audio import audio_url, seconds_of
from forebay.protocol.prompts import as_dict, as_list
from forebay.protocol.requests import SALT
from forebay.protocol.routes import MESSAGE, Route
from forebay.protocol.routes.pooling import PAIRS, ScoreRoute
from forebay.protocol.routes.speech import TOKENS_A_SECOND
from forebay.simulator import replies
from forebay.simulator.options import CHARACTERS_A_TOKEN, Options
from forebay.simulator.steps import Generation

_MOST_CHOICES = 16_384
_IMAGE_TOKENS = 256
_AUDIO_STARTS = (b"RIFF", b"ID3", b"\xff", b"OggS", b"fLaC", b"FORM", b"\x1a\x45\xdf\xa3")


class ErrorReply(Exception):
    def __init__(self, status: int, message: str, kind: str, param: str | None = None, *, waits: bool = True) -> None:
        super().__init__(message)
        self.status = status
        self.body = replies.error(status, message, kind, param)
        self.headers = {"Retry-After": "1"} if status == 429 and waits else {}

    def body_on(self, route: Route) -> dict[str, Any]:
        """Return the body as vLLM gives it on that route. A request that does not parse has the usual one."""
        error = self.body["error"]
        if route.name != MESSAGE.name or error["type"] == "Bad Request":
            return self.body
        return {"type": "error", "error": {"type": error["type"], "message": error["message"]}}


@dataclass
class ParsedRequest:
    body: dict[str, Any]
    texts: list[str]
    """The text of each message or input."""
    chat: dict[str, Any]
    """The body in the words of a chat, where it can be put so."""
    pairs: Sequence[tuple[str, str]] = ()
    """The texts to score against each other."""
    seconds: float = 0
    """The length of its recording."""

    @property
    def prompt(self) -> str:
        return self.texts[-1] if self.texts else ""


def read(route: Route, content: bytes) -> ParsedRequest:
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        raise _invalid("body.1", "json_invalid", "JSON decode error") from None
    if isinstance(body, dict) and isinstance(route, ScoreRoute):
        return _with_pairs(body)
    field = route.request.content_field
    if not isinstance(body, dict) or (body.get(field) is None and route.as_chat(body).get("input") is None):
        raise _invalid(f"body.{field}", "missing", "Field required")
    outputs = body.get("structured_outputs")
    if isinstance(outputs, dict) and not isinstance(outputs.get("choice"), list | None):
        raise _invalid("body.structured_outputs.choice", "list_type", "Input should be a valid list")
    chat = route.as_chat(body)
    if not route.takes_messages:
        items: Any = chat.get(field, chat.get("input"))
        # A list of token ids is one input.
        is_list = isinstance(items, list) and not (items and isinstance(items[0], int))
        return ParsedRequest(body, [str(item) for item in items] if is_list else [str(items)], chat)
    if not isinstance(messages := chat["messages"], list) or not all(isinstance(each, dict) for each in messages):
        raise _invalid("body.messages", "list_type", "Input should be a valid list")
    return ParsedRequest(body, [text_of(message.get("content")) for message in messages], chat)


def _with_pairs(body: dict[str, Any]) -> ParsedRequest:
    for names in (("query", "documents"), *PAIRS):
        first, second = (
            [text_of(as_dict(each).get("content", each)) for each in as_list(body.get(name))] for name in names
        )
        if second and len(first) in (1, len(second)):
            pairs = list(zip(itertools.cycle(first), second))
            return ParsedRequest(body, [f"{query} {text}" for query, text in pairs], body, pairs)
    raise _bad("At least one text_pair element must be given")


def read_form(fields: Mapping[str, Any], audio: bytes | None) -> ParsedRequest:
    """Read a request with a recording. Its text is a digest of that, by which a test can tell which one it was."""
    if not audio:
        raise _invalid("body.file", "missing", "Field required")
    if not audio.startswith(_AUDIO_STARTS) and audio[4:8] != b"ftyp":
        raise _bad("Invalid or corrupted audio data.")
    flags = {name: fields[name].lower() == "true" for name in ("stream", "stream_include_usage") if name in fields}
    body = {**fields, **flags, "file": audio_url(audio)}
    return ParsedRequest(body, [hashlib.sha256(audio).hexdigest()[:16]], {}, seconds=seconds_of(body["file"]))


def check_faults(parsed: ParsedRequest, options: Options, *, is_full: bool = False) -> None:
    if options.fault in ("error", "dead"):
        raise ErrorReply(500, "The simulated engine has failed.", "InternalServerError")
    if options.fault == "refuse":
        raise _bad("The simulated model has no chat template.")
    if options.fault == "overloaded":
        raise ErrorReply(503, "The engine is currently busy and cannot accept new requests.", "Service Unavailable")
    if options.fault == "rate_limited" or is_full:
        raise ErrorReply(429, "Too many requests.", "RateLimitError")
    if options.poison and any(options.poison in text for text in parsed.texts):
        # vLLM's errors can quote the input too.
        message = f"The simulated engine cannot run this request: {parsed.prompt[:100]}"
        raise ErrorReply(500, message, "InternalServerError")


def check_model(body: dict[str, Any], options: Options) -> None:
    model = body.get("model") or options.model
    if not (options.any_model or model == options.model or model in options.adapters):
        raise ErrorReply(404, f"The model `{model}` does not exist.", "NotFoundError", "model")


def plan(route: Route, parsed: ParsedRequest, options: Options) -> Generation:
    check_model(parsed.body, options)
    if route.takes_audio:
        return Generation(math.ceil(parsed.seconds * TOKENS_A_SECOND), options.output_tokens, "stop")
    body = parsed.body | parsed.chat
    if not parsed.texts:
        raise _bad("Provide at least one message or input.")

    temperature = _number(body, "temperature", 1)
    if temperature < 0:
        raise _bad(f"temperature must be non-negative, got {float(temperature)}.", "temperature")
    limit = int(_number(body, "max_completion_tokens", _number(body, "max_tokens", options.max_model_len)))
    if not 1 <= limit <= options.max_model_len:
        raise _bad(f"max_tokens={limit} must be between 1 and max_model_len={options.max_model_len}.", "max_tokens")
    if _number(body, "n", 1) > _MOST_CHOICES:
        raise _bad(f"n must be at most {_MOST_CHOICES}.", "n")
    prompt_tokens = sum(len(text) // CHARACTERS_A_TOKEN + 1 for text in parsed.texts)
    if _number(body, "truncate_prompt_tokens", 0):
        prompt_tokens = min(prompt_tokens, options.max_model_len)
    longest = prompt_tokens if route.takes_messages else max(map(len, parsed.texts)) // CHARACTERS_A_TOKEN + 1
    if min(longest, prompt_tokens) > options.max_model_len:
        message = f"This model's maximum context length is {options.max_model_len} tokens; got {longest}."
        raise _bad(message, "input_tokens")

    if not route.generates:
        return Generation(prompt_tokens, 0, "stop")
    text = "".join(_as_templated(route, parsed)) if options.has_cache else ""
    prompt_tokens, salt = max(prompt_tokens, len(text) // CHARACTERS_A_TOKEN), str(body.get(SALT))
    length = max(options.output_tokens, int(_number(body, "min_tokens", 0)))
    if body.get("ignore_eos") or limit < length:
        length = max(min(limit, options.max_model_len - prompt_tokens), 1)
        return Generation(prompt_tokens, length, "length", text, salt)
    return Generation(prompt_tokens, length, "stop", text, salt)


def _as_templated(route: Route, parsed: ParsedRequest) -> Iterator[str]:
    """Yield the prompt as a cache sees it: the tools, and then each text and image in its place."""
    if not route.takes_messages:
        yield from parsed.texts
        return
    if tools := parsed.body.get("tools"):
        yield json.dumps(tools)
    for content in (message.get("content") for message in parsed.chat["messages"]):
        for part in content if isinstance(content, list) else [content]:
            if isinstance(part, dict) and "image_url" in part:
                yield hashlib.shake_128(json.dumps(part).encode()).hexdigest(_IMAGE_TOKENS * CHARACTERS_A_TOKEN // 2)
            else:
                yield text_of([part] if isinstance(part, dict) else part)


def text_of(content: Any) -> str:
    if isinstance(content, list):
        return " ".join(str(part.get("text", "") if isinstance(part, dict) else part) for part in content)
    return "" if content is None else str(content)


def _number(body: dict[str, Any], field: str, default: float) -> float:
    value = body.get(field)
    if value is None:
        return default
    if not isinstance(value, int | float) or not abs(value) < 2**63:
        raise _invalid(f"body.{field}", "float_parsing", "Input should be a valid number")
    return value


def _invalid(place: str, kind: str, message: str) -> ErrorReply:
    return ErrorReply(
        400, f"1 validation error:\n  { {'type': kind, 'loc': place, 'msg': message} }", "Bad Request", place
    )


def _bad(message: str, param: str | None = None) -> ErrorReply:
    return ErrorReply(400, message, "BadRequestError", param)


def tokenize(body: dict[str, Any], options: Options) -> dict[str, Any]:
    """A token is four bytes of the text, so that `detokenize` can give it back."""
    check_model(body, options)
    text = body.get("prompt") or "".join(text_of(part.get("content")) for part in body.get("messages", ()))
    data = text.encode(errors="replace")
    steps = range(0, len(data), CHARACTERS_A_TOKEN)
    tokens = [int.from_bytes(b"\1" + data[at : at + CHARACTERS_A_TOKEN]) for at in steps]
    return {"count": len(tokens), "max_model_len": options.max_model_len, "tokens": tokens, "token_strs": None}


def count_tokens(body: dict[str, Any], options: Options) -> dict[str, Any]:
    check_model(body, options)
    count = sum(len(text) // CHARACTERS_A_TOKEN + 1 for text in read(MESSAGE, json.dumps(body).encode()).texts)
    return {"input_tokens": count, "context_management": {"original_input_tokens": count}}


def detokenize(body: dict[str, Any], options: Options) -> dict[str, Any]:
    check_model(body, options)
    data = b"".join(token.to_bytes((token.bit_length() + 7) // 8)[1:] for token in body["tokens"])
    return {"prompt": data.decode(errors="replace")}


def with_adapter(body: dict[str, Any], options: Options) -> tuple[str, ...]:
    name = body["lora_name"]
    if name in options.adapters and not body.get("load_inplace"):
        raise ErrorReply(400, f"The lora adapter '{name}' has already been loaded.", "InvalidUserInput")
    return tuple(dict.fromkeys((*options.adapters, name)))


def without_adapter(body: dict[str, Any], options: Options) -> tuple[str, ...]:
    name = body["lora_name"]
    if name not in options.adapters:
        raise ErrorReply(404, f"The lora adapter '{name}' cannot be found.", "NotFoundError")
    return tuple(other for other in options.adapters if other != name)
