"""The table of the routes that take a model. All that differs between them is in this folder.

To add a route, add an entry here. One whose replies have a new shape also needs a subclass of `Route`.
"""

from typing import Any

from forebay.protocol import replies, requests
from forebay.protocol.chunks import OPENAI_STREAM
from forebay.protocol.routes.base import Route
from forebay.protocol.routes.embedding import EmbeddingRoute
from forebay.protocol.routes.generation import GenerationRoute

__all__ = ["Route"]

CHAT = GenerationRoute(
    "chat",
    "/v1/chat/completions",
    requests.ChatRequest,
    replies.ChatReply,
    answer_field="choices",
    canary={"messages": [{"role": "user", "content": "ping"}], "max_tokens": 1},
    stream_format=OPENAI_STREAM,
    summary="Answer a chat, whole or as a stream.",
    span_name="chat_completion",
    operation="chat",
)
COMPLETE = GenerationRoute(
    "complete",
    "/v1/completions",
    requests.CompletionRequest,
    replies.CompletionReply,
    answer_field="choices",
    canary={"prompt": "ping", "max_tokens": 1},
    stream_format=OPENAI_STREAM,
    summary="Continue a text, whole or as a stream.",
    span_name="completion",
    operation="text_completion",
    default_max_tokens=16,
)
EMBED = EmbeddingRoute(
    "embed",
    "/v1/embeddings",
    requests.EmbeddingRequest,
    replies.EmbeddingReply,
    answer_field="data",
    canary={"input": "ping"},
    summary="Embed texts.",
    span_name="embedding",
    operation="embeddings",
)
TOKENIZE = Route("tokenize", "/tokenize", requests.TokenizeRequest, replies.Tokens, "tokens")
DETOKENIZE = Route("detokenize", "/detokenize", requests.DetokenizeRequest, replies.Detokenized, "prompt", str)

ROUTES: dict[str, Route] = {route.name: route for route in (CHAT, COMPLETE, EMBED)}
"""The routes that run the model. Each has a built-in task, and the gateway serves it live and in batches."""
ROUTE_OF_PATH = {route.path: route for route in ROUTES.values()}
ROUTE_OF_TASK = {route.task_name: route for route in ROUTES.values()}


def route_of_reply(reply: Any) -> Route | None:
    """Return the route whose replies have this shape. A journal's lines do not name their routes."""
    return next((route for route in ROUTES.values() if isinstance(reply, dict) and route.recognizes(reply)), None)
