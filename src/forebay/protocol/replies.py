"""Defines the models of the replies that an inference server sends."""

import base64
import struct
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from forebay import errors
from forebay.protocol.reasoning import reasoning_of

M = TypeVar("M", bound=BaseModel)

_FLOATS = {"float32": "f", "float16": "e"}


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class Usage(Open):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None


class Reply(Open):
    """The fields that all replies share. Unknown fields are kept as attributes."""

    model: str | None = None
    usage: Usage | None = None

    @property
    def answer(self) -> Any:
        """The text or the vector, or a list of them if the reply has several."""
        raise NotImplementedError


class Generated(Reply):
    _parsed: Any = None

    @property
    def parsed(self) -> Any:
        """The answer as an instance of the Pydantic model that was the request's schema, or else None."""
        return self._parsed

    def parse_as(self, schema: type[BaseModel], texts: list[str]) -> None:
        """Parse each of the reply's texts as the model. Raises InvalidOutput."""
        try:
            self._parsed = next(iter([schema.model_validate_json(text) for text in texts]), None)
        except ValidationError as error:
            first = error.errors()[0]
            reason = f"{'.'.join(map(str, first['loc'])) or 'the whole'}: {first['msg']}"
            message = f"The answer is no valid {schema.__name__} ({reason})"
            raise errors.InvalidOutput(message, 200, self.model_dump(exclude_unset=True)) from None


class Function(Open):
    name: str
    arguments: str
    """The arguments in JSON, as the model wrote them."""


class ToolCall(Open):
    id: str | None = None
    type: str | None = "function"
    function: Function


class Message(Open):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None

    @property
    def thoughts(self) -> str:
        return self.reasoning or reasoning_of(self.model_extra or {})


class ChatChoice(Open):
    message: Message
    finish_reason: str | None = None
    logprobs: dict[str, Any] | None = None


class ChatReply(Generated):
    choices: list[ChatChoice] = Field(min_length=1)

    @property
    def reasoning(self) -> str:
        return self.choices[0].message.thoughts

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [typed(ToolCall, call) for call in self.choices[0].message.tool_calls or ()]

    @property
    def text(self) -> str:
        """The first choice's content; empty when the model only called tools."""
        return self.choices[0].message.content or ""

    @property
    def answer(self) -> Any:
        return one_or_all([choice.message.content or "" for choice in self.choices])


class CompletionChoice(Open):
    text: str
    reasoning: str | None = None
    finish_reason: str | None = None
    logprobs: dict[str, Any] | None = None


class CompletionReply(Generated):
    choices: list[CompletionChoice] = Field(min_length=1)

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning or ""

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text

    @property
    def answer(self) -> Any:
        return one_or_all([choice.text for choice in self.choices])


class Embedding(Open):
    embedding: list[float] | str
    """This is a string when the request asked for base64."""


class EmbeddingReply(Reply):
    data: list[Embedding]

    _packing: tuple[str | None, str | None] = (None, None)

    def packed_as(self, request: dict[str, Any]) -> None:
        """Note how the numbers of a base64 vector are laid out, which only the request says."""
        self._packing = request.get("embed_dtype"), request.get("endianness")

    @property
    def vectors(self) -> list[list[float]]:
        """One vector for each input, in order, and decoded if they came as base64."""
        return [self._unpack(item.embedding) for item in self.data]

    @property
    def vector(self) -> list[float]:
        return self._unpack(self.data[0].embedding)

    def _unpack(self, embedding: list[float] | str) -> list[float]:
        return unpack_vector(embedding, *self._packing)

    @property
    def answer(self) -> Any:
        return one_or_all([item.embedding for item in self.data])


def unpack_vector(embedding: list[float] | str, dtype: str | None, endianness: str | None) -> list[float]:
    """Return the numbers of a vector, which may have come as base64."""
    if not isinstance(embedding, str):
        return embedding
    if (code := _FLOATS.get(str(dtype := dtype or "float32"))) is None:
        raise errors.InvalidParameters(f"Only float32 and float16 are decoded. Read {dtype} from `data`.")
    try:
        packed = base64.b64decode(embedding, validate=True)
        count = len(packed) // struct.calcsize(code)
        return list(struct.unpack(f"{'>' if endianness == 'big' else '<'}{count}{code}", packed))
    except (ValueError, struct.error):
        raise errors.UnexpectedFormat(f"An embedding is not base64 of {dtype} numbers", 200) from None


def in_strict_json(constant: str) -> float | None:
    """Return what stands for NaN or an infinity in a reply. OpenAI and vLLM give an impossible token -9999."""
    return -9999.0 if constant == "-Infinity" else None


def one_or_all(answers: list[Any]) -> Any:
    return answers[0] if len(answers) == 1 else answers


class ModelCard(Open):
    id: str
    parent: str | None = None
    """The base model, if this is a LoRA adapter."""
    root: str | None = None
    max_model_len: int | None = None
    servers: list[str] = []
    """The URLs of the servers that offer it."""


class ModelList(Open):
    data: list[ModelCard]


class Tokens(Reply):
    tokens: list[int]
    count: int
    max_model_len: int | None = None


class Detokenized(Reply):
    prompt: str


def typed(kind: type[M], body: dict[str, Any]) -> M:
    try:
        made: M = kind.__pydantic_validator__.validate_python(body)
        return made
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise errors.UnexpectedFormat(f"The reply has a bad field {field!r}", 200, body) from None
