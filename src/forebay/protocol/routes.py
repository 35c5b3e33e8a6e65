"""The three inference routes, and all that differs between them."""

from dataclasses import dataclass

from forebay.protocol.replies import ChatReply, CompletionReply, EmbeddingReply, Reply
from forebay.protocol.requests import Body, ChatRequest, CompletionRequest, EmbeddingRequest, Request


@dataclass(frozen=True, eq=False)
class Route:
    name: str
    path: str
    request: type[Request]
    reply: type[Reply]
    canary: Body
    """The smallest request that makes the engine work."""

    @property
    def task_name(self) -> str:
        return f"forebay.{self.name}"


CHAT = Route(
    "chat",
    "/v1/chat/completions",
    ChatRequest,
    ChatReply,
    {"messages": [{"role": "user", "content": "ping"}], "max_tokens": 1},
)
COMPLETE = Route("complete", "/v1/completions", CompletionRequest, CompletionReply, {"prompt": "ping", "max_tokens": 1})
EMBED = Route("embed", "/v1/embeddings", EmbeddingRequest, EmbeddingReply, {"input": "ping"})

ROUTES = {route.name: route for route in (CHAT, COMPLETE, EMBED)}
ROUTE_OF_PATH = {route.path: route for route in ROUTES.values()}
ROUTE_OF_TASK = {route.task_name: route for route in ROUTES.values()}
