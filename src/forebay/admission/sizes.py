"""Measures a request before it runs, and records what it used when it has run."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Any, NamedTuple

from forebay.errors import ConfigurationError, InvalidJob
from forebay.protocol.prefixes import BLOCK, BYTES_A_TOKEN, prefix_hashes
from forebay.protocol.prompts import as_list
from forebay.protocol.requests import Body
from forebay.protocol.routes import Route
from forebay.protocol.routes.base import LARGEST_SIZE
from forebay.settings import SIZERS

_TOKENS_A_MESSAGE = 4


class Size(NamedTuple):
    """Every measure of a request. All go to Redis, so that the workers' setting decides which one counts."""

    tokens: int
    """The estimated tokens of the prompt."""
    bytes: int
    most_output: int
    own: int | None = None
    sequences: int = 1
    """How many of the server's slots it takes."""
    prefixes: Sequence[str] = ()
    """Hashes of the prompt's start, by which the queue finds the server that has it."""

    def encode(self) -> list[Any]:
        if self.sequences > 1 or self.prefixes:
            return [*self[:3], False if self.own is None else self.own, *self[4 : 6 if self.prefixes else 5]]
        return [measure for measure in self[:4] if measure is not None]


class RequestUsage(NamedTuple):
    """What became of a request that the server worked on, or turned away for want of room."""

    tokens: tuple[int, int] | None = None
    """The input and output tokens, if they are known."""
    seconds: float | None = None
    """How long the answer took, if there was one."""
    is_refused: bool = False
    model: str = ""
    """The name by which the server knows the model."""
    has_failed: bool = False
    cached_tokens: int = 0
    """Those of the input tokens that came from the server's cache."""
    estimated_output: int = 0
    """The tokens that its text comes to, if its whole reply had no usage."""


@dataclass(frozen=True)
class Sizer:
    name: str
    image_tokens: int

    def measure(self, route: Route, body: Body) -> Size:
        """Return every measure of a request, which need not be valid. It raises InvalidJob if a user's sizer fails."""
        own = None if self.name in SIZERS else self._own(body)
        tokens, size = self.prompt_size(route, body)
        has_a_block = route.generates and tokens * BYTES_A_TOKEN >= BLOCK
        prefixes = prefix_hashes(route.as_chat(body), self.image_tokens) if has_a_block else ()
        return Size(tokens, size, route.max_output(body), own, route.count_sequences(body), prefixes)

    def prompt_size(self, route: Route, body: Body) -> tuple[int, int]:
        """Return an estimate of the prompt's tokens, and its bytes."""
        tokens, size = route.repeated_characters(body) / BYTES_A_TOKEN, 0.0
        for part in route.prompt_parts(body):
            if isinstance(part, str):
                length = len(part) if part.isascii() else len(part.encode(errors="replace"))
                tokens, size = tokens + length / BYTES_A_TOKEN, size + length
            elif isinstance(part, dict):
                tokens, size = tokens + (route.media_tokens(part) or self.image_tokens), size + _length_of_media(part)
            else:
                tokens, size = tokens + 1, size + BYTES_A_TOKEN
        tokens += _TOKENS_A_MESSAGE * len(as_list(body.get("messages")))
        return min(round(tokens), LARGEST_SIZE), round(size)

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


@cache
def _function_named(name: str) -> Callable[[Body], Any]:
    try:
        function: Callable[[Body], Any] = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigurationError(f"Bad setting scheduling.sizer: {error}") from None
    if not callable(function):
        raise ConfigurationError(f"Bad setting scheduling.sizer: {name} is not a function")
    return function


def _length_of_media(part: dict[str, Any]) -> int:
    values = (inner for value in part.values() for inner in (value.values() if isinstance(value, dict) else [value]))
    return sum(len(value) for value in values if isinstance(value, str))
