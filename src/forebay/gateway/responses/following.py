"""Reading a kept response for its tenant: as it is now, or as a stream from any of its events on."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any

from fastapi import Request

from forebay.gateway.bodies import count_as_body
from forebay.gateway.dependencies import state_of
from forebay.gateway.errors import ApiError, not_found, store_unavailable
from forebay.gateway.files.store import StoreFailed
from forebay.gateway.responses.background import RunReader, settle
from forebay.gateway.responses.keeping import KeptResponse, Part
from forebay.gateway.state import GatewayState
from forebay.protocol.chunks import Event
from forebay.protocol.routes import RESPOND
from forebay.queue.admin import controls
from forebay.queue.outages import wait_for_redis
from forebay.system.aio import wait_at_most

_KEEPALIVE_SECONDS = 15
_EVENTS_A_WRITE = 256
_COPIES_IN_A_STREAM = 6
"""How often a stream repeats what a response has, such as its instructions or its text."""


async def own_response(
    state: GatewayState, tenant: str, response_id: str, parts: Sequence[Part], param: str | None = None
) -> KeptResponse:
    """Return the tenant's response, with the outcome of its job if that has just ended."""
    kept = await state.responses.find(tenant, response_id, parts)
    if kept and kept.is_unsettled:
        await settle(state.responses, response_id)
        kept = await state.responses.find(tenant, response_id, parts)
    if not kept:
        raise not_found("response", response_id, param)
    return kept


async def read_part(request: Request, kept: KeptResponse, part: Part, copies: int = 1) -> Any:
    """Read a part, which counts against the gateway's memory as a body does until the request is answered."""
    await count_as_body(request, kept.item.tenant, copies * kept.size_of(part))
    return await state_of(request).responses.read(kept, part)


async def as_it_is(request: Request, tenant: str, response_id: str) -> dict[str, Any]:
    state = state_of(request)
    kept = await own_response(state, tenant, response_id, ["response", "queued"])
    response: dict[str, Any] = await read_part(request, kept, "response" if kept.has("response") else "queued")
    if kept.has("response"):
        return response
    stage, _ = await controls.locate(response_id).send(state.client)
    has_started = stage in ("running", "ended") or "runs" in kept.item.fields
    return response | {"status": "in_progress" if has_started else "queued"}


async def stream_of(request: Request, tenant: str, response_id: str, after: int) -> AsyncIterator[bytes]:
    """Yield the events whose numbers are above `after`, up to the last. It waits out an outage of Redis."""
    stream = RESPOND.stream
    try:
        async for events in _events(request, tenant, response_id):
            new = [event for event in events if event["sequence_number"] > after]
            after = new[-1]["sequence_number"] if new else after
            # A proxy closes a connection that is silent for long.
            yield b"".join(map(stream.frame, new)) if events else b": waiting\n\n"
    except (ApiError, StoreFailed) as error:
        refusal = error if isinstance(error, ApiError) else store_unavailable()
        yield stream.frame(stream.error_event(refusal.body_for(RESPOND), {"sequence_number": after}))


async def _events(request: Request, tenant: str, response_id: str) -> AsyncIterator[list[Event]]:
    """Yield all the events, some of them twice. An empty list says that none has come for a while."""
    state = state_of(request)

    async def find(*parts: Part) -> KeptResponse:
        return await wait_for_redis(lambda: own_response(state, tenant, response_id, parts))

    while not (kept := await find("response", "queued", "events")).has("response"):
        reader = RunReader(state.client, await read_part(request, kept, "queued", _COPIES_IN_A_STREAM))
        yield reader.opening
        async with aclosing(_while_queued(state, response_id, reader)) as running:
            async for events in running:
                yield events
    if kept.has("events"):
        events = await read_part(request, kept, "events")
    else:
        events = RESPOND.stream.as_events(await read_part(request, kept, "response", _COPIES_IN_A_STREAM))
    for start in range(0, len(events), _EVENTS_A_WRITE):
        yield events[start : start + _EVENTS_A_WRITE]


async def _while_queued(state: GatewayState, response_id: str, reader: RunReader) -> AsyncGenerator[list[Event], None]:
    has_news = asyncio.Event()

    def hear(*_: object) -> None:
        has_news.set()

    for watcher in (state.cues, state.watcher):
        watcher.watch([response_id], hear)
    try:
        while reader.is_queued:
            has_news.clear()
            events = await wait_for_redis(reader.read)
            if events:
                yield events
            elif events is None and reader.is_queued:
                await wait_at_most(_KEEPALIVE_SECONDS, has_news.wait())
                if not has_news.is_set():
                    yield []
    finally:
        for watcher in (state.cues, state.watcher):
            watcher.unwatch([response_id], hear)
