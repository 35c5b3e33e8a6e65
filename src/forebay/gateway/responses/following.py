"""Reading a kept response for its tenant: as it is now, or as a stream from any of its events on."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any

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


async def as_it_is(state: GatewayState, tenant: str, response_id: str) -> dict[str, Any]:
    kept = await own_response(state, tenant, response_id, ["response", "queued"])
    response: dict[str, Any] = await state.responses.read(kept, "response" if kept.has("response") else "queued")
    if kept.has("response"):
        return response
    stage, _ = await controls.locate(response_id).send(state.client)
    has_started = stage in ("running", "ended") or "runs" in kept.item.fields
    return response | {"status": "in_progress" if has_started else "queued"}


async def stream_of(state: GatewayState, tenant: str, response_id: str, after: int) -> AsyncIterator[bytes]:
    """Yield the events whose numbers are above `after`, up to the last. It waits out an outage of Redis."""
    stream = RESPOND.stream
    try:
        async for events in _events(state, tenant, response_id):
            new = [event for event in events if event["sequence_number"] > after]
            after = new[-1]["sequence_number"] if new else after
            # A proxy closes a connection that is silent for long.
            yield b"".join(map(stream.frame, new)) if events else b": waiting\n\n"
    except (ApiError, StoreFailed) as error:
        refusal = error if isinstance(error, ApiError) else store_unavailable()
        yield stream.frame(stream.error_event(refusal.body_for(RESPOND), {"sequence_number": after}))


async def _events(state: GatewayState, tenant: str, response_id: str) -> AsyncIterator[list[Event]]:
    """Yield all the events, some of them twice. An empty list says that none has come for a while."""

    async def find(*parts: Part) -> KeptResponse:
        return await wait_for_redis(lambda: own_response(state, tenant, response_id, parts))

    while not (kept := await find("response", "queued", "events")).has("response"):
        reader = RunReader(state.client, await state.responses.read(kept, "queued"))
        yield reader.opening
        async with aclosing(_while_queued(state, response_id, reader)) as running:
            async for events in running:
                yield events
    if kept.has("events"):
        events = await state.responses.read(kept, "events")
    else:
        events = RESPOND.stream.as_events(await state.responses.read(kept, "response"))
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
