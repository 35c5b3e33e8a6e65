"""Reply bodies, and the errors that refusals stand for."""

import json
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from forebay import errors

_LONGEST_QUOTE = 2000


class _Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class Usage(_Open):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None


class Reply(_Open):
    """The fields that all replies share. Unknown fields are kept as attributes."""

    model: str | None = None
    usage: Usage | None = None

    @property
    def answer(self) -> Any:
        """The text or the vector, or a list of them if the reply has several."""
        raise NotImplementedError


class Message(_Open):
    role: str | None = None
    content: str | None = None


class ChatChoice(_Open):
    message: Message
    finish_reason: str | None = None


class ChatReply(Reply):
    choices: list[ChatChoice] = Field(min_length=1)

    @property
    def text(self) -> str:
        """The first choice's content; empty when the model only called tools."""
        return self.choices[0].message.content or ""

    @property
    def answer(self) -> Any:
        return _one_or_all([choice.message.content or "" for choice in self.choices])


class CompletionChoice(_Open):
    text: str
    finish_reason: str | None = None


class CompletionReply(Reply):
    choices: list[CompletionChoice] = Field(min_length=1)

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text

    @property
    def answer(self) -> Any:
        return _one_or_all([choice.text for choice in self.choices])


class Embedding(_Open):
    embedding: list[float] | str
    """A string when the request asked for base64."""


class EmbeddingReply(Reply):
    data: list[Embedding]

    @property
    def answer(self) -> Any:
        return _one_or_all([item.embedding for item in self.data])


def _one_or_all(answers: list[Any]) -> Any:
    return answers[0] if len(answers) == 1 else answers


class ModelCard(_Open):
    id: str
    parent: str | None = None
    """Set for a LoRA adapter."""


class ModelList(_Open):
    data: list[ModelCard]


def decode_answer(content: bytes) -> dict[str, Any] | None:
    """The body of a 200, or None if it is no answer: a proxy can send a page or an error with that status."""
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        return None
    is_answer = isinstance(body, dict) and isinstance(body.get("choices", body.get("data")), list)
    return body if is_answer else None


def error_from_reply(status: int, content: bytes, *, has_retry_after: bool = False) -> errors.InferenceError:
    """The typed error for a reply that is no answer, carrying the server's own message."""
    body: Any
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        body = content[:_LONGEST_QUOTE].decode(errors="replace")
    message, param = _message_and_param(body)
    return _error_class(status, message, param, has_retry_after)(message or f"HTTP {status}", status, body)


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
    408: errors.RequestTimeout,
    429: errors.ServerOverloaded,
    507: errors.OutOfMemory,
}


def _error_class(status: int, message: str, param: Any, has_retry_after: bool) -> type[errors.InferenceError]:
    if status in _BY_STATUS:
        return _BY_STATUS[status]
    # A proxy with nothing behind it says 503 too, so only a 503 that asks for patience is an overload.
    if status == 503 and (has_retry_after or any(word in message.lower() for word in ("busy", "overload"))):
        return errors.ServerOverloaded
    if status >= 500:
        return errors.InternalError
    if status >= 400:
        return errors.PromptTooLong if param in ("input_tokens", "input_text") else errors.InvalidParameters
    return errors.ResponseError
