"""Turns a server's error replies into Forebay's exceptions."""

import json
import re
from typing import Any

from forebay import errors

_LONGEST_QUOTE = 2000
# Anchored, since a message can go on to quote the prompt.
_OUT_OF_MEMORY = re.compile(
    r"(?:[\w.]*Error: )?(?:(?:CUDA|HIP|XPU|MPS backend)(?: error:)? )?out of memory|\[enforce fail at alloc_cpu",
    re.IGNORECASE,
)
_TOO_LONG = re.compile(
    "|".join(
        (
            r"this model's maximum context length is",
            # vLLM, once it has counted the tokens of the images.
            r"the (?:\w+ )?prompt \(.{1,40}\) (?:plus .{1,60} )?is longer than the maximum model length",
            r"the prompt \(.{1,40}\) is too long to fit",
            r"input length \(\d+\) exceeds model's maximum context length",
            # SGLang.
            r"(?:the )?input (?:length )?\(\d+ tokens\) (?:is longer than|exceeds) the",
            r"requested token count exceeds the model's maximum context length",
            r"multimodal prompt is too long",
            # llama.cpp.
            r"(?:the )?request (?:\(\d+ tokens\) )?exceeds the available context size",
            r"input (?:\(\d+ tokens\) )?is (?:too large to process|larger than the max context size)",
        )
    ),
    re.IGNORECASE,
)
_ASKS_FOR_PATIENCE = ("busy", "overload", "queue is full", "aborted by a higher priority")


def error_from_reply(status: int, content: bytes, *, has_retry_after: bool = False) -> errors.InferenceError:
    """Return the exception for a reply that is no answer, with the server's own message."""
    body: Any
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        body = content[:_LONGEST_QUOTE].decode(errors="replace")
    message, param = _message_and_param(body)
    kind = _error_class(status, message, param, has_retry_after)
    if kind is errors.UnexpectedFormat and isinstance(body, str):
        kind = errors.DeserializationFailed
    return kind(message or f"HTTP {status}", status, body)


def error_from_event(event: dict[str, Any]) -> errors.InferenceError:
    """Return the exception for an error inside a stream. Its status is in its body, since 200 has gone out already."""
    detail = event.get("error")
    code = (detail if isinstance(detail, dict) else event).get("code")
    status = code if isinstance(code, int) and 400 <= code < 600 else 500
    message, param = _message_and_param(event)
    return _error_class(status, message, param, has_retry_after=False)(message, status, event)


def _message_and_param(body: Any) -> tuple[str, Any]:
    # vLLM alone uses {"error": {...}}, {"error": "..."} and {"detail": "..."}; its older releases a flat object.
    detail = (body.get("error") or body.get("detail") or body) if isinstance(body, dict) else body
    if isinstance(detail, dict) and isinstance(detail.get("message"), str):
        return detail["message"], detail.get("param")
    return (detail.strip() if isinstance(detail, str) else json.dumps(detail)[:_LONGEST_QUOTE]), None


_BY_STATUS: dict[int, type[errors.InferenceError]] = {
    401: errors.Unauthorized,
    403: errors.Unauthorized,
    404: errors.InvalidModel,
    408: errors.GenerationTimeout,
    501: errors.InvalidParameters,
    507: errors.OutOfMemory,
}


def _error_class(status: int, message: str, param: Any, has_retry_after: bool) -> type[errors.InferenceError]:
    if status in _BY_STATUS:
        return _BY_STATUS[status]
    words = message.lower()
    if status in (429, 503) and "kv cache" in words:
        return errors.KvCacheExhausted
    # A proxy with nothing behind it says 503 too, so only a 503 that asks for patience is an overload.
    if status == 429 or (status == 503 and (has_retry_after or any(phrase in words for phrase in _ASKS_FOR_PATIENCE))):
        return errors.ServerOverloaded
    if status == 503 and ("loading" in words or "not loaded" in words):
        return errors.ModelNotLoaded
    if status >= 400 and _TOO_LONG.match(message):
        return errors.PromptTooLong
    if status >= 500:
        return errors.OutOfMemory if _OUT_OF_MEMORY.match(message) else errors.InternalError
    if status >= 400:
        return errors.PromptTooLong if param in ("input_tokens", "input_text") else errors.InvalidParameters
    return errors.UnexpectedFormat
