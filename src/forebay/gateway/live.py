"""One live request: its wait for a server, its answer, and its caller's hanging up."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from forebay import strict_json
from forebay.client.caller import Caller
from forebay.client.order import Order
from forebay.client.readiness import NoServer
from forebay.client.streams import Pump
from forebay.errors import ForebayError, InvalidModel, Unauthorized
from forebay.gateway.bodies import respond
from forebay.gateway.demand import LiveDemand
from forebay.gateway.desk import Ticket, current_ticket
from forebay.gateway.refusals import Refusal, no_server, refusal_of, shutting_down
from forebay.protocol.answers import check_shape
from forebay.protocol.chunks import Event

_LAST_EVENT_SECONDS = 0.5
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    # Or nginx would hold the chunks back.
    (b"x-accel-buffering", b"no"),
]


class LiveReply(Response):
    """Calls the server while it is being sent, since only then can it hear the caller hang up."""

    def __init__(self, caller: Caller, demand: LiveDemand, order: Order, ticket: Ticket) -> None:
        super().__init__()
        self._caller = caller
        self._demand = demand
        self._order = order
        self._ticket = ticket

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        current_ticket.set(self._ticket)
        with self._demand.request():
            try:
                async with while_connected(receive):
                    await self._find_server()
                    if self._order.body.get("stream"):
                        await self._stream(send)
                    else:
                        reply = await self._caller.call(self._order)
                        check_shape(self._order.route, self._order.body, reply)
                        await respond(reply)(scope, receive, send)
            except (ForebayError, Refusal) as error:
                refusal = error if isinstance(error, Refusal) else self._refusal_of(error)
                if "retry-after" in refusal.headers:
                    self._demand.turn_away()
                    self._caller.servers.want_room()
                raise refusal from None

    def _refusal_of(self, error: ForebayError) -> Refusal:
        if isinstance(error, InvalidModel):
            servers, order = self._caller.servers, self._order
            # The server's 404 may be the first news that it has changed its model, and a known one may come back.
            with suppress(InvalidModel):
                if not servers.place(order.route, order.model).servers:
                    servers.want(order.route, order.model)
                    return no_server()
        return refusal_of(error)

    async def _find_server(self) -> None:
        servers, order = self._caller.servers, self._order
        try:
            async with asyncio.timeout_at(self._ticket.deadline):
                await servers.find(order.route, order.model)
        except (NoServer, TimeoutError) as setback:
            servers.want(order.route, order.model)
            if servers.gate.is_caller_urgent:
                servers.hurry(order.route, order.model)
            if isinstance(setback, NoServer) and isinstance(setback.error, Unauthorized):
                raise setback.error from None
            raise no_server() from None

    async def _stream(self, send: Send) -> None:
        body = self._order.body
        options = body.get("stream_options") or {}
        # The tenant is charged by the usage, whether or not the caller wants to see it.
        self._order.body = body | {"stream_options": options | {"include_usage": True}}
        shows_usage = bool(options.get("include_usage"))
        pump = Pump(self._caller, self._order)
        try:
            # Until the first chunk, an error can still have its status.
            events = await pump.take()
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            end = b"data: [DONE]\n\n"
            try:
                while events:
                    content = b"".join(_framed(event) for event in events if event["choices"] or shows_usage)
                    await send({"type": "http.response.body", "body": content, "more_body": True})
                    events = await pump.take()
            except ForebayError as error:
                end = _framed(refusal_of(error).body)
            except asyncio.CancelledError:
                # The drain has ended, or else the caller has hung up and this goes nowhere.
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LAST_EVENT_SECONDS):
                        await send({"type": "http.response.body", "body": _framed(shutting_down().body)})
                raise
            await send({"type": "http.response.body", "body": end})
        finally:
            pump.close()


def _framed(event: Event) -> bytes:
    return b"data: %s\n\n" % strict_json.dumps(event, separators=(",", ":")).encode()


@asynccontextmanager
async def while_connected(receive: Receive) -> AsyncIterator[None]:
    """Cancels the block, and raises ClientDisconnect, when the caller hangs up. Read the body first."""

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
