"""One request and its reply, whole or streamed. Whatever is not a whole answer is raised."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from forebay import errors
from forebay.client.http import Link, body_of
from forebay.client.observation import Observation, count_inputs
from forebay.client.order import Order
from forebay.protocol.chunks import CUT_SHORT, ChunkReader, Event, as_event
from forebay.protocol.refusals import error_from_reply

_LINGER_SECONDS = 0.05
"""The end of the body follows [DONE] at once, and only a connection that was read to there can be used again."""


async def exchange(link: Link, order: Order, content: bytes, timeout: float, seen: Observation) -> dict[str, Any]:
    """For a stream it returns the reply without its text."""
    if order.reader:
        return await _stream(link, order, content, timeout, seen)
    reply = await link.send(order.route.path, content, timeout, seen.trace_headers)
    seen.status, seen.reply_headers = reply.status_code, reply.headers
    return _whole(link, order, reply.content, seen)


def _whole(link: Link, order: Order, content: bytes, seen: Observation) -> dict[str, Any]:
    assert seen.status is not None
    if seen.status != 200 or (body := order.route.decode(content)) is None:
        has_retry_after = "retry-after" in seen.reply_headers
        raise error_from_reply(seen.status, link.without_key(content), has_retry_after=has_retry_after)
    if any(isinstance(one, dict) and one.get("finish_reason") in CUT_SHORT for one in body.get("choices") or ()):
        raise errors.InternalError("The server gave the answer up before its end", 200, body)
    return body


async def _stream(link: Link, order: Order, content: bytes, timeout: float, seen: Observation) -> dict[str, Any]:
    asked = order.body.get("n")
    chunks = ChunkReader(count_inputs(order) * (max(asked, 1) if isinstance(asked, int) else 1))
    try:
        async with link.open(order.route.path, content, timeout, seen.trace_headers) as (reply, limit):
            seen.status, seen.reply_headers = reply.status_code, reply.headers
            kind = reply.headers.get("content-type", "").lower()
            if reply.status_code != 200 or kind.startswith(("application/json", "text/html")):
                # A gateway may gather a stream itself.
                whole = _whole(link, order, await reply.aread(), seen)
                if not all(isinstance(choice, dict) for choice in whole["choices"]):
                    raise errors.UnexpectedFormat("The reply has a bad field 'choices'", 200, whole)
                _deliver(order, [as_event(whole)], seen)
                return whole
            body: Any = body_of(reply)
            async with aclosing(aiter(body)) as pieces:
                await _read(pieces, chunks, order, limit, seen)
    except (errors.ConnectionLost, errors.RequestTimeout) as error:
        if not chunks.is_done:
            if seen.status == 200 and isinstance(error, errors.ConnectionLost):
                message = f"The stream from {link.url} was cut after {chunks.count} chunks"
                raise errors.StreamInterrupted(message, 200) from None
            raise
    except errors.InferenceError as error:
        message, body = json.loads(link.without_key(json.dumps([error.message, error.body]).encode()))
        raise type(error)(message, error.status, body) from None
    chunks.end()
    return chunks.summary


async def _read(
    pieces: AsyncIterator[bytes], chunks: ChunkReader, order: Order, limit: asyncio.Timeout, seen: Observation
) -> None:
    clock = asyncio.get_running_loop().time
    async for piece in pieces:
        if chunks.is_done:
            continue
        events: list[Event] = []
        try:
            events.extend(chunks.feed(piece))
        finally:
            is_full = events and _deliver(order, events, seen)
        if chunks.is_done:
            limit.reschedule(clock() + _LINGER_SECONDS)
        elif is_full and order.reader:
            # The time that a slow reader takes is not the server's.
            left = (limit.when() or 0) - clock()
            limit.reschedule(None)
            await order.reader.until_room()
            limit.reschedule(clock() + left)


def _deliver(order: Order, events: list[Event], seen: Observation) -> bool:
    assert order.reader
    if order.first_chunk_at is None:
        order.first_chunk_at = time.monotonic()
    seen.chunks += len(events)
    order.chunks += len(events)
    return order.reader.put(events)
