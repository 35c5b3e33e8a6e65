"""One live request: its wait for a server, its answer, and its caller's hanging up."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from forebay.client.streams import StreamPump
from forebay.errors import ForebayError, InvalidModel, Unauthorized
from forebay.gateway.bodies import respond
from forebay.gateway.errors import ApiError, api_error_of, no_server, shutting_down
from forebay.gateway.live.demand import LiveDemand
from forebay.gateway.live.permits import LiveContext, live_context
from forebay.protocol.chunks import Event, has_content
from forebay.servers.attempts import Retrier, WaitPolicy
from forebay.servers.call import InferenceCall
from forebay.servers.readiness import NoServer
from forebay.system.aio import wait_at_most

_LAST_EVENT_SECONDS = 0.5
# The second keeps nginx from holding the chunks back.
STREAM_HEADERS = {"content-type": "text/event-stream; charset=utf-8", "x-accel-buffering": "no"}
_RAW_STREAM_HEADERS = [(name.encode(), value.encode()) for name, value in STREAM_HEADERS.items()]


class Keeper:
    """Sees a reply on its way to the caller, in order to name it and keep it. As it is, it does neither."""

    def shown(self, event: Event) -> Event:
        return event

    async def kept(self, reply: dict[str, Any]) -> dict[str, Any]:
        return reply

    async def kept_in(self, last: Event) -> Event:
        """Keep the reply that a stream's last event has, and return the event as it is shown."""
        return last


class LiveReply(Response):
    """A response that calls the server while it is being sent, since only then can it hear the caller hang up."""

    def __init__(
        self, retrier: Retrier, demand: LiveDemand, call: InferenceCall, context: LiveContext, keeper: Keeper
    ) -> None:
        super().__init__()
        self._retrier = retrier
        self._demand = demand
        self._call = call
        self._context = context
        self._keeper = keeper
        self._policy = WaitPolicy.WAIT_HERE if context.deadline is None else WaitPolicy.FAIL_NOW

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        live_context.set(self._context)
        with self._demand.request():
            try:
                async with while_connected(receive):
                    if self._policy is WaitPolicy.FAIL_NOW:
                        await self._find_server()
                    if self._call.body.get("stream"):
                        await self._stream(send)
                    else:
                        reply = await self._retrier.call(self._call, self._policy)
                        self._call.route.check_shape(self._call.body, reply)
                        await respond(await self._keeper.kept(reply))(scope, receive, send)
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
        route = self._call.route
        stream, latest = route.stream, Event()
        shows_usage, self._call.body = stream.shows_usage(self._call.body), stream.request(self._call.body)
        pump = StreamPump(self._retrier, self._call, self._policy)

        def ending_with(error: ApiError) -> bytes:
            return stream.frame(stream.error_event(error.body_for(route), latest))

        try:
            # Until the first chunk, an error can still have its status.
            events = await pump.take()
            await send({"type": "http.response.start", "status": 200, "headers": _RAW_STREAM_HEADERS})
            try:
                last = None
                while events:
                    # The last event waits until the answer is charged, since a caller may hang up as soon as it has it.
                    last = events.pop() if stream.is_last(events[-1]) else None
                    shown = [self._keeper.shown(event) for event in events if shows_usage or has_content(event)]
                    latest, content = shown[-1] if shown else latest, b"".join(map(stream.frame, shown))
                    await send({"type": "http.response.body", "body": content, "more_body": True})
                    events = await pump.take()
                end = stream.frame(await self._keeper.kept_in(last)) if last else stream.end
            except (ForebayError, ApiError) as error:
                end = ending_with(error if isinstance(error, ApiError) else api_error_of(error))
            except asyncio.CancelledError:
                # The drain has ended, or else the caller has hung up and this goes nowhere.
                farewell = send({"type": "http.response.body", "body": ending_with(shutting_down())})
                await wait_at_most(_LAST_EVENT_SECONDS, farewell)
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
