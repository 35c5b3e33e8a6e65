"""How large a request is, as far as that can be told before it runs, and as it turns out."""

import json
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Any, NamedTuple

from forebay.errors import ConfigurationError, InvalidJob
from forebay.protocol.requests import Body
from forebay.protocol.routes import EMBED, Route
from forebay.settings import SIZERS

LARGEST_SIZE = 10**9
_BYTES_A_TOKEN = 4
_TOKENS_A_MESSAGE = 4
_FOR_THE_TEMPLATE = ("tools", "documents", "chat_template_kwargs", "suffix")
_TEXTS = ("text", "thinking", "refusal", "name")
_MEDIA = ("image_url", "audio_url", "video_url", "input_audio")


class Size(NamedTuple):
    """Every measure goes to Redis, so that the workers' setting decides which counts."""

    tokens: int
    """Of the prompt."""
    bytes: int
    most_output: int
    own: int | None = None
    sequences: int = 1
    """How many of the server's slots it takes."""

    def encode(self) -> list[int]:
        if self.sequences > 1:
            return [*self[:3], False if self.own is None else self.own, self.sequences]
        return [measure for measure in self[:4] if measure is not None]


class RequestUsage(NamedTuple):
    """What became of a request that the server worked on, or turned away for want of room."""

    tokens: tuple[int, int] | None = None
    """In and out, if the reply said."""
    seconds: float | None = None
    """If it was answered."""
    is_refused: bool = False
    model: str = ""
    """As the server knows it."""


@dataclass(frozen=True)
class Sizer:
    name: str
    image_tokens: int

    def measure(self, route: Route, body: Body) -> Size:
        """`body` need not be valid. Raises InvalidJob if the user's function fails."""
        tokens = size = 0.0
        for part in _parts(body):
            if isinstance(part, str):
                length = len(part) if part.isascii() else len(part.encode(errors="replace"))
                tokens, size = tokens + length / _BYTES_A_TOKEN, size + length
            elif isinstance(part, dict):
                tokens, size = tokens + self.image_tokens, size + _length_of_media(part)
            else:
                tokens, size = tokens + 1, size + _BYTES_A_TOKEN
        tokens += _TOKENS_A_MESSAGE * len(_listed(body.get("messages")))
        own = None if self.name in SIZERS else self._own(body)
        return Size(
            min(round(tokens), LARGEST_SIZE), round(size), _most_output(route, body), own, count_sequences(route, body)
        )

    def check(self) -> None:
        if self.name not in SIZERS:
            _function_named(self.name)

    def _own(self, body: Body) -> int:
        function = _function_named(self.name)
        try:
            size = function(body)
        except Exception as error:
            # Its message may quote the prompt, and this one is logged.
            raise InvalidJob(f"The sizer {self.name} raised {type(error).__name__}") from error
        if not (isinstance(size, Real) and 0 <= float(size) <= LARGEST_SIZE):
            raise InvalidJob(f"The sizer {self.name} has to return a number from 0 to {LARGEST_SIZE:,}")
        return round(float(size))


def count_sequences(route: Route, body: Body) -> int:
    """Return how many sequences the server runs for a request: one for each answer to each prompt or input."""
    answers = max((n for n in (body.get("n"), body.get("best_of")) if isinstance(n, int)), default=1)
    return min(route.count_inputs(body) * max(answers, 1), LARGEST_SIZE)


def has_prompt(body: Body) -> bool:
    return any(part != "" for part in _prompt_parts(body))


@cache
def _function_named(name: str) -> Callable[[Body], Any]:
    try:
        function: Callable[[Body], Any] = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigurationError(f"Bad setting scheduling.sizer: {error}") from None
    if not callable(function):
        raise ConfigurationError(f"Bad setting scheduling.sizer: {name} is not a function")
    return function


def _parts(body: Body) -> Iterator[str | float | dict[str, Any]]:
    yield from _prompt_parts(body)
    yield from (_as_text(body[field]) for field in _FOR_THE_TEMPLATE if body.get(field))


def _prompt_parts(body: Body) -> Iterator[str | float | dict[str, Any]]:
    """Each text, token id, and part that is an image, a sound or a video."""
    for field in ("messages", "prompt", "input"):
        for each in _listed(body.get(field)):
            for part in _listed(each):
                if isinstance(part, dict):
                    yield from _message_parts(part)
                elif isinstance(part, str | int | float):
                    yield part
    if body.get("prompt_embeds"):
        yield {"data": body["prompt_embeds"]}


def _message_parts(message: dict[str, Any]) -> Iterator[str | dict[str, Any]]:
    for part in _listed(message.get("content")):
        if isinstance(part, dict):
            texts = [part[field] for field in _TEXTS if isinstance(part.get(field), str)]
            yield from texts
            if not texts or any(part.get(field) for field in _MEDIA):
                yield part
        elif isinstance(part, str):
            yield part
    # A chat template may print any of the rest, such as tool calls and reasoning.
    yield from (_as_text(value) for field, value in message.items() if value and field not in ("role", "content"))


def _listed(value: Any) -> list[Any] | tuple[Any, ...]:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


def _as_text(value: Any) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value)
    except (TypeError, ValueError, RecursionError):
        # The request is refused for this when it is encoded.
        return ""


def _length_of_media(part: dict[str, Any]) -> int:
    values = (inner for value in part.values() for inner in (value.values() if isinstance(value, dict) else [value]))
    return sum(len(value) for value in values if isinstance(value, str))


def _most_output(route: Route, body: Body) -> int:
    if route is EMBED or not route.needs_engine:
        return 0
    limit, choices = body.get("max_completion_tokens") or body.get("max_tokens"), body.get("n")
    if not (isinstance(limit, int) and limit > 0):
        return LARGEST_SIZE
    return min(
        limit * route.count_inputs(body) * (choices if isinstance(choices, int) and choices > 0 else 1), LARGEST_SIZE
    )
