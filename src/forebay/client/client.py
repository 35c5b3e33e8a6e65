"""The client that users call, inside a task or alone."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Self, TypeVar

from pydantic import ValidationError

from forebay.client.caller import Caller
from forebay.client.gate import OpenGate
from forebay.client.servers import Servers
from forebay.errors import ResponseError
from forebay.protocol.replies import ChatReply, CompletionReply, EmbeddingReply, Reply
from forebay.protocol.requests import Body, ChatRequest, CompletionRequest, EmbeddingRequest
from forebay.protocol.routes import CHAT, COMPLETE, EMBED, Route
from forebay.settings import load_settings

R = TypeVar("R", bound=Reply)

Content = str | Sequence[Any] | Body
Send = Callable[[Route, Body], Coroutine[Any, Any, dict[str, Any]]]


class Calls:
    """Each call takes a string, a list, an OpenAI body or a request model, and body fields as keywords."""

    def __init__(self, send: Send) -> None:
        self._send = send

    async def chat(self, request: Content | ChatRequest | None = None, /, **fields: Any) -> ChatReply:
        return await self._call(CHAT, ChatReply, request, fields)

    async def complete(self, request: Content | CompletionRequest | None = None, /, **fields: Any) -> CompletionReply:
        return await self._call(COMPLETE, CompletionReply, request, fields)

    async def embed(self, request: Content | EmbeddingRequest | None = None, /, **fields: Any) -> EmbeddingReply:
        return await self._call(EMBED, EmbeddingReply, request, fields)

    async def _call(self, route: Route, reply_type: type[R], request: Any, fields: Body) -> R:
        reply = await self._send(route, route.request.body_from(request, fields))
        try:
            return reply_type.model_validate(reply)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            raise ResponseError(f"The reply has a bad field {field!r}", 200, reply) from None


class BlockingCalls:
    """The same calls for code that cannot await. `run` takes a coroutine to its end."""

    def __init__(self, calls: Calls, run: Callable[[Coroutine[Any, Any, Any]], Any]) -> None:
        self._calls = calls
        self._run = run

    def chat(self, request: Content | ChatRequest | None = None, /, **fields: Any) -> ChatReply:
        return self._finish(self._calls.chat(request, **fields))

    def complete(self, request: Content | CompletionRequest | None = None, /, **fields: Any) -> CompletionReply:
        return self._finish(self._calls.complete(request, **fields))

    def embed(self, request: Content | EmbeddingRequest | None = None, /, **fields: Any) -> EmbeddingReply:
        return self._finish(self._calls.embed(request, **fields))

    def _finish(self, call: Coroutine[Any, Any, R]) -> R:
        reply: R = self._run(call)
        return reply


class Client(Calls):
    """Calls servers directly, with retries and a breaker for each, and no queue. Keywords are settings."""

    def __init__(self, servers: str | Sequence[str] | None = None, **settings: Any) -> None:
        loaded = load_settings(servers=servers, **settings)
        loaded.require_servers()
        self._servers = Servers(loaded, OpenGate())
        super().__init__(Caller(self._servers, waits_out_outages=False).call)

    async def aclose(self) -> None:
        await self._servers.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()
