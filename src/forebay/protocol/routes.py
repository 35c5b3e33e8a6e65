"""The routes that take a model, and all that differs between them."""

import json
from dataclasses import dataclass
from typing import Any

from forebay.protocol.replies import (
    ChatReply,
    CompletionReply,
    Detokenized,
    EmbeddingReply,
    Reply,
    Tokens,
    in_strict_json,
)
from forebay.protocol.requests import (
    Body,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    EmbeddingRequest,
    Request,
    TokenizeRequest,
)


@dataclass(frozen=True, eq=False)
class Route:
    name: str
    path: str
    request: type[Request]
    reply: type[Reply]
    canary: Body
    """The smallest request that makes the engine work. Empty for the tokenizer's routes, which need no engine."""
    answer_field: str = "choices"

    def decode(self, content: bytes) -> dict[str, Any] | None:
        """The body of a 200, or None if it is no answer: a proxy can send a page or an error with that status."""
        try:
            body = json.loads(content, parse_constant=_nothing if self is EMBED else in_strict_json)
        except (ValueError, RecursionError):
            return None
        shape = str if self is DETOKENIZE else list
        return body if isinstance(body, dict) and isinstance(body.get(self.answer_field), shape) else None

    def count_inputs(self, body: Body) -> int:
        """Return how many prompts or inputs a request has. A list of token ids is one."""
        content = None if self is CHAT else body.get(self.request.content_field)
        return len(content) if isinstance(content, list | tuple) and content and not isinstance(content[0], int) else 1

    @property
    def needs_engine(self) -> bool:
        return bool(self.canary)

    @property
    def task_name(self) -> str:
        return f"forebay.{self.name}"


def _nothing(_: str) -> None:
    """No number may stand in for a part of a vector."""


CHAT = Route(
    "chat",
    "/v1/chat/completions",
    ChatRequest,
    ChatReply,
    {"messages": [{"role": "user", "content": "ping"}], "max_tokens": 1},
)
COMPLETE = Route("complete", "/v1/completions", CompletionRequest, CompletionReply, {"prompt": "ping", "max_tokens": 1})
EMBED = Route("embed", "/v1/embeddings", EmbeddingRequest, EmbeddingReply, {"input": "ping"}, "data")
TOKENIZE = Route("tokenize", "/tokenize", TokenizeRequest, Tokens, {}, "tokens")
DETOKENIZE = Route("detokenize", "/detokenize", DetokenizeRequest, Detokenized, {}, "prompt")

ROUTES = {route.name: route for route in (CHAT, COMPLETE, EMBED)}
"""Those that run the model, and so have a task."""
ROUTE_OF_PATH = {route.path: route for route in ROUTES.values()}
ROUTE_OF_TASK = {route.task_name: route for route in ROUTES.values()}
