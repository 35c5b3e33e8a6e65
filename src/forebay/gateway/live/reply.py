"""One live request: its wait for a server, its answer, and its caller's hanging up."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from forebay.client.streams import StreamPump
from forebay.errors import ForebayError, InvalidModel, Unauthorized
from forebay.gateway.bodies import respond
from forebay.gateway.errors import ApiError, api_error_of, no_server, shutting_down
from forebay.gateway.live.demand import LiveDemand
from forebay.gateway.live.permits import LiveContext, live_context
from forebay.servers.attempts import Retrier
from forebay.servers.call import InferenceCall
from forebay.servers.readiness import NoServer
from forebay.system.aio import wait_at_most

_LAST_EVENT_SECONDS = 0.5
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    # Or nginx would hold the chunks back.
    (b"x-accel-buffering", b"no"),
]


class LiveReply(Response):
    """A response that calls the server while it is being sent, since only then can it hear the caller hang up."""

    def __init__(self, retrier: Retrier, demand: LiveDemand, call: InferenceCall, context: LiveContext) -> None:
        super().__init__()
        self._retrier = retrier
        self._demand = demand
        self._call = call
        self._context = context

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        live_context.set(self._context)
        with self._demand.request():
            try:
                async with while_connected(receive):
                    await self._find_server()
                    if self._call.body.get("stream"):
                        await self._stream(send)
                    else:
                        reply = await self._retrier.call(self._call)
                        self._call.route.check_shape(self._call.body, reply)
                        await respond(reply)(scope, receive, send)
            except (ForebayError, ApiError) as error:
                api_error = error if isinstance(error, ApiError) else self._refusal_of(error)
                if "retry-after" in api_error.headers:
                    self._demand.turn_away()
                    self._retrier.servers.want_room()
                raise api_error from None

    def _refusal_of(self, error: ForebayError) -> ApiError:
        if isinstance(error, InvalidModel):
            servers, call = self._retrier.servers, self._call
            # The server's 404 may be the first news that it has changed its model, and a known one may come back.
            with suppress(InvalidModel):
                if not servers.place(call.route, call.model).servers:
                    servers.want(call.route, call.model)
                    return no_server()
        return api_error_of(error)

    async def _find_server(self) -> None:
        servers, call = self._retrier.servers, self._call
        try:
            async with asyncio.timeout_at(self._context.deadline):
                await servers.find(call.route, call.model)
        except (NoServer, TimeoutError) as retryable:
            servers.want(call.route, call.model)
            if servers.gate.is_caller_urgent:
                servers.hurry(call.route, call.model)
            if isinstance(retryable, NoServer) and isinstance(retryable.error, Unauthorized):
                raise retryable.error from None
            raise no_server() from None

    async def _stream(self, send: Send) -> None:
        body, stream = self._call.body, self._call.route.stream
        options = body.get("stream_options") or {}
        # The tenant is charged by the usage, whether or not the caller wants to see it.
        self._call.body = body | {"stream_options": options | {"include_usage": True}}
        shows_usage = bool(options.get("include_usage"))
        pump = StreamPump(self._retrier, self._call)
        try:
            # Until the first chunk, an error can still have its status.
            events = await pump.take()
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            end = stream.end
            try:
                while events:
                    content = b"".join(
                        stream.frame(event) for event in events if stream.has_content(event) or shows_usage
                    )
                    await send({"type": "http.response.body", "body": content, "more_body": True})
                    events = await pump.take()
            except ForebayError as error:
                end = stream.frame(api_error_of(error).body)
            except asyncio.CancelledError:
                # The drain has ended, or else the caller has hung up and this goes nowhere.
                await wait_at_most(
                    _LAST_EVENT_SECONDS,
                    send({"type": "http.response.body", "body": stream.frame(shutting_down().body)}),
                )
                raise
            await send({"type": "http.response.body", "body": end})
        finally:
            pump.close()


@asynccontextmanager
async def while_connected(receive: Receive) -> AsyncIterator[None]:
    """Cancel the block and raise ClientDisconnect if the caller hangs up. Read the body first."""

    async def listen() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        connected.reschedule(0)

    try:
        async with asyncio.timeout(None) as connected:
            listening = asyncio.create_task(listen())
            try:
                yield
            finally:
                listening.cancel()
    except TimeoutError:
        if connected.expired():
            raise ClientDisconnect from None
        raise
