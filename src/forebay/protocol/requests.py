"""Request bodies."""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from forebay.errors import InvalidParameters

Body = dict[str, Any]


class Request(BaseModel):
    """The fields that all routes share. Any other field is sent as given."""

    model_config = ConfigDict(extra="allow", hide_input_in_errors=True)

    content_field: ClassVar[str]
    """The field that a bare string or list stands for."""

    model: str | None = None
    stream: Literal[False] | None = None

    @field_validator("stream", mode="before")
    @classmethod
    def _refuse_streams(cls, value: Any) -> Any:
        if value:
            raise ValueError("this call returns one whole reply, so it cannot be streamed")
        return value

    def __json__(self) -> Body:
        """The body as sent. Celery's serializer calls this too, so a request can be a task's argument."""
        return self.model_dump(mode="json", exclude_unset=True)

    @classmethod
    def body_from(cls, request: Any, fields: Body | None = None) -> Body:
        """Turn any accepted form of a request, with `fields` laid over it, into a checked body."""
        if isinstance(request, Request):
            body = request.__json__()
        elif isinstance(request, dict):
            body = request
        elif isinstance(request, str | list | tuple):
            body = {cls.content_field: cls._content_from(request)}
        elif request is None:
            body = {}
        else:
            raise InvalidParameters(f"A request is a string, a list or a dict, not {type(request).__name__}")
        if fields:
            body = cls._with_fields(body, fields)
        try:
            cls.model_validate(body)
        except ValidationError as error:
            first = error.errors()[0]
            reason = first["msg"].removeprefix("Value error, ")
            raise InvalidParameters(f"Bad request field {first['loc'][0]!r}: {reason}") from None
        return body

    @classmethod
    def _content_from(cls, content: Any) -> Any:
        return content

    @classmethod
    def _with_fields(cls, body: Body, fields: Body) -> Body:
        return body | fields


class ChatRequest(Request):
    """The body of `/v1/chat/completions`."""

    content_field = "messages"

    messages: list[dict[str, Any]] = Field(min_length=1)

    @classmethod
    def _content_from(cls, content: Any) -> Any:
        return [{"role": "user", "content": content}] if isinstance(content, str) else content

    @classmethod
    def _with_fields(cls, body: Body, fields: Body) -> Body:
        """A server would ignore a `system` field without a word, so that keyword becomes a message."""
        body = body | {name: value for name, value in fields.items() if name != "system"}
        if fields.get("system") and isinstance(body.get("messages"), list | tuple):
            body["messages"] = [{"role": "system", "content": fields["system"]}, *body["messages"]]
        return body


class CompletionRequest(Request):
    """The body of `/v1/completions`."""

    content_field = "prompt"

    prompt: str | list[Any]


class EmbeddingRequest(Request):
    """The body of `/v1/embeddings`. Multimodal models take `messages` in place of `input`."""

    content_field = "input"

    messages: list[dict[str, Any]] | None = None
    input: str | list[Any] | None = Field(default=None, validate_default=True)

    @field_validator("input")
    @classmethod
    def _require_content(cls, value: Any, info: Any) -> Any:
        if value is None and not info.data.get("messages"):
            raise ValueError("Field required")
        return value
