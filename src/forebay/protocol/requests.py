"""Defines the models of the requests that an inference server takes."""

import base64
import hashlib
import json
import os
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from forebay.errors import InvalidParameters, SerializationFailed
from forebay.protocol.structured import translate

Body = dict[str, Any]

_FOR_THE_SDK = {
    "timeout": "Use the setting request_timeout_seconds, or asyncio.timeout.",
    "extra_headers": "Forebay sends no headers of yours.",
    "extra_query": "Forebay sends no query of yours.",
}
_FOR_THE_MESSAGES = frozenset(("system", "images", "image", "image_url"))

SALT = "cache_salt"
_MARK = "forebay-"

_KINDS = {
    b"\x89PNG": "png",
    b"\xff\xd8\xff": "jpeg",
    b"GIF8": "gif",
    b"RIFF": "webp",
    b"BM": "bmp",
    b"II*\0": "tiff",
    b"MM\0*": "tiff",
}


class Request(BaseModel):
    """The fields that all routes share. Any other field is sent as given."""

    model_config = ConfigDict(extra="allow", hide_input_in_errors=True)

    content_field: ClassVar[str]
    """The field that a bare string or list stands for."""
    _bare_types: ClassVar[tuple[type, ...]] = (str, list, tuple)
    _own_fields: ClassVar[tuple[str, ...]] = ()
    """Those of the fields for a chat's messages that this route's server reads as they are."""

    model: str | None = None
    stream: bool | None = None

    def __json__(self) -> Body:
        """Return the body as it is sent. Celery's serializer calls this, so a request can be a task's argument."""
        return self.body_from(self, may_stream=True)

    def _given(self) -> Body:
        # As JSON, a path or bytes would become text.
        kept = {name: value for name, value in self if isinstance(value, type) or _holds_a_file(value)}
        return self.model_dump(mode="json", exclude_unset=True, exclude=set(kept)) | kept

    @classmethod
    def body_from(cls, request: Any, fields: Body | None = None, *, may_stream: bool = False) -> Body:
        """Turn any accepted form of a request, with `fields` laid over it, into a checked body."""
        return cls.read(request, fields, may_stream=may_stream)[0]

    @classmethod
    def read(
        cls, request: Any, fields: Body | None = None, *, may_stream: bool = False
    ) -> tuple[Body, type[BaseModel] | None]:
        """Return the checked body, and the Pydantic model that the answer has to fit, if there is one."""
        if isinstance(request, Request):
            body = request._given()
        elif isinstance(request, dict):
            body = request
        elif isinstance(request, cls._bare_types):
            body = {cls.content_field: cls._content_from(request)}
        elif request is None:
            body = {}
        else:
            raise InvalidParameters(f"A request is a string, a list or a dict, not {type(request).__name__}")
        if fields:
            if for_the_sdk := _FOR_THE_SDK.keys() & fields.keys():
                name = min(for_the_sdk)
                raise InvalidParameters(f"{name!r} would go into the body and be ignored. {_FOR_THE_SDK[name]}")
            body = body | fields
        body = with_extra_body(body)
        if not _FOR_THE_MESSAGES.isdisjoint(body):
            body = cls._with_whole_messages(body)
        if body.get("stream") and not may_stream:
            raise InvalidParameters(
                "Bad request field 'stream': this call returns one whole reply, so it cannot be streamed"
            )
        body, schema = translate(body)
        body = cls._in_own_terms(body)
        try:
            cls.model_validate(body)
        except ValidationError as error:
            first = error.errors()[0]
            reason = first["msg"].removeprefix("Value error, ")
            field = repr(first["loc"][0]) if first["loc"] else "name"
            raise InvalidParameters(f"Bad request field {field}: {reason}") from None
        return body, schema

    @classmethod
    def _content_from(cls, content: Any) -> Any:
        is_one_turn = cls.content_field == "messages" and isinstance(content, str)
        return [{"role": "user", "content": content}] if is_one_turn else content

    @classmethod
    def _in_own_terms(cls, body: Body) -> Body:
        """Return the body with what it says in a chat's words put in this route's. A server would ignore those."""
        return body

    @classmethod
    def _with_whole_messages(cls, body: Body) -> Body:
        """Refuse the fields that belong in a chat's messages. A server would ignore them without a word."""
        ignored = _FOR_THE_MESSAGES.difference(name for name in cls._own_fields if body.get(name))
        if name := next((name for name in sorted(ignored) if body.get(name)), None):
            advice = "A chat takes pictures as 'images'" if name.startswith("image") else "Only a chat takes it"
            raise InvalidParameters(f"Bad request field {name!r}: the server would ignore it. {advice}")
        return {name: value for name, value in body.items() if name not in ignored}


class _Sampled(Request):
    """vLLM's sampling fields. Only their types are checked, since the ranges are the server's to set."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    logit_bias: dict[Any, float] | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    echo: bool | None = None
    stream_options: dict[str, Any] | None = None


class ChatRequest(_Sampled):
    """The body of `/v1/chat/completions`."""

    content_field = "messages"

    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: int | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    @classmethod
    def _with_whole_messages(cls, body: Body) -> Body:
        """Put `system` and `images` into the messages."""
        fields, body = body, super()._with_whole_messages(body | {"system": None, "images": None})
        messages = body.get("messages")
        if not (isinstance(messages, list | tuple) and messages and isinstance(messages[-1], dict)):
            return body
        if images := fields.get("images"):
            parts = [image_part(image) for image in (images if isinstance(images, list | tuple) else [images])]
            content = messages[-1].get("content") or []
            parts += content if isinstance(content, list) else [{"type": "text", "text": content}]
            body["messages"] = [*messages[:-1], messages[-1] | {"content": parts}]
        if fields.get("system"):
            body["messages"] = [{"role": "system", "content": fields["system"]}, *body["messages"]]
        return body


class CompletionRequest(_Sampled):
    """The body of `/v1/completions`."""

    content_field = "prompt"

    prompt: str | list[Any]
    logprobs: int | None = None


class TextOrMessages(Request):
    messages: list[dict[str, Any]] | None = None

    @field_validator("input", "prompt", check_fields=False)
    @classmethod
    def _require_content(cls, value: Any, info: Any) -> Any:
        if value is None and not info.data.get("messages"):
            raise ValueError("Field required")
        return value


class EmbeddingRequest(TextOrMessages):
    """The body of `/v1/embeddings`. Multimodal models take `messages` in place of `input`."""

    content_field = "input"

    input: str | list[Any] | None = Field(default=None, validate_default=True)


class TokenizeRequest(TextOrMessages):
    """A string is a prompt, and a list is messages, to which the server applies the chat template."""

    content_field = "prompt"

    prompt: str | None = Field(default=None, validate_default=True)


class DetokenizeRequest(Request):
    content_field = "tokens"

    tokens: list[int]


def table_advice(items: Any) -> str | None:
    """Return what to tell a caller who gives a table for a list. Iterating over it gives columns, and not rows."""
    if not (hasattr(type(items), "columns") and hasattr(type(items), "shape")):
        return None
    kind = type(items).__name__
    return f'not a {kind}, which gives its columns. Pass one column, as in table["prompt"], or a list of rows'


def with_extra_body(body: Body) -> Body:
    """Lift the fields of `extra_body` to the top. OpenAI's SDK takes vLLM's own there, where a server ignores them."""
    if not isinstance(extra := body.get("extra_body"), dict):
        return body
    return {name: value for name, value in body.items() if name != "extra_body"} | extra


def renamed(body: Body, names: dict[str, str]) -> Body:
    """Return the body with some fields under other names. One that it has under both keeps the value of the new."""
    moved = {new: body[old] for old, new in names.items() if body.get(old) is not None and body.get(new) is None}
    return {name: value for name, value in body.items() if name not in names} | moved


def _holds_a_file(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_a_file, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bytes | bytearray | os.PathLike)


def encode(body: Body) -> bytes:
    try:
        return json.dumps(body, allow_nan=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise SerializationFailed(f"The request is not JSON: {error}") from None


def scoped_to_tenant(tenant: str, value: Any = None) -> str:
    """Return what stands for a tenant's own salt or id. No value of another tenant's gives the same."""
    return _MARK + hashlib.sha256(json.dumps([tenant, value]).encode()).hexdigest()[:32]


def has_tenants_salt(body: Body) -> bool:
    return isinstance(salt := body.get(SALT), str) and salt.startswith(_MARK)


def image_part(image: Any) -> dict[str, Any]:
    """Return a message part for an image. A string is only ever a URL, so a job cannot make a worker read its files."""
    if isinstance(image, str) and image.startswith(("http://", "https://", "data:")):
        url = image
    elif isinstance(image, bytes):
        url = _data_url(image, "An image")
    elif isinstance(image, os.PathLike):
        try:
            url = _data_url(Path(image).read_bytes(), os.fspath(image))
        except OSError as error:
            raise InvalidParameters(f"Cannot read the image {os.fspath(image)}: {error.strerror}") from None
    else:
        raise InvalidParameters("An image is bytes, a pathlib.Path, or a string that is an http or data URL")
    return {"type": "image_url", "image_url": {"url": url}}


def _data_url(content: bytes, name: str) -> str:
    for start, kind in _KINDS.items():
        if content.startswith(start):
            return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    raise InvalidParameters(f"{name} is not PNG, JPEG, GIF, WebP, BMP or TIFF")
