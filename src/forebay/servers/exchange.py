"""Sends one request and reads its reply, whole or streamed. Whatever is not a whole answer is raised."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import httpx

from forebay import errors
from forebay.protocol.chunks import CUT_SHORT, Event, StreamReader
from forebay.protocol.errors import error_from_reply
from forebay.servers.call import InferenceCall
from forebay.servers.health.progress import OpenRequest
from forebay.servers.http import ServerConnection, body_of
from forebay.servers.observation import Observation

LARGE_BYTES = 128 * 2**10
READ_AT_ONCE = 4
"""How many large replies are read from one server at once. The rest wait in their sockets, and take no memory."""
_GAP = 0.1
_GAP_FOR_URGENT = 1
"""The two gaps are the pause after a large reply, as a share of the time for which it held the loop."""

_STREAM_FACTOR = 4
"""A stream may be this many times as large as a reply, since most of it is framing that is not kept."""
_LINGER_SECONDS = 0.05
"""How long to wait for the body's end after [DONE]. Only a connection that was read to there can be reused."""


class LargeReplies:
    """Spaces large replies out for urgent work. A megabyte of vectors holds the loop for tens of milliseconds."""

    def __init__(self, largest: int) -> None:
        self.largest = largest
        """The limit on a reply in bytes. A larger one fails its request, since it could take all the memory."""
        self.urgent_work = 0
        """How many urgent requests and jobs are under way."""
        self._lock = asyncio.Lock()

    async def wait_for_turn(self) -> None:
        """Wait until the caller may process its reply. The turn lasts until the caller next awaits something."""
        await self._lock.acquire()
        asyncio.get_running_loop().call_soon(self._end_turn, time.monotonic())

    def _end_turn(self, started: float) -> None:
        gap = (time.monotonic() - started) * (_GAP_FOR_URGENT if self.urgent_work else _GAP)
        asyncio.get_running_loop().call_later(min(gap, 1), self._lock.release)


class Exchange:
    """Sends requests to one server and reads their replies."""

    def __init__(self, connection: ServerConnection, large_replies: LargeReplies) -> None:
        self._most_bytes = large_replies.largest
        self._connection = connection
        self._large_replies = large_replies
        self._large_reads = asyncio.Semaphore(READ_AT_ONCE)

    async def send(self, request: OpenRequest, content: bytes, seen: Observation) -> dict[str, Any]:
        """Send the request and return the reply. A stream's reply has no text, since that went to the call's reader."""
        call = request.call
        if call.reader:
            return await _stream(self._connection, request, content, seen, self._most_bytes)
        try:
            async with request.limit, self._connection.open(call.route.path, content, seen.request_headers) as reply:
                seen.status, seen.reply_headers = reply.status_code, reply.headers
                body = await self._read(reply, request)
        except TimeoutError as error:
            raise request.error or error from None
        return _whole(self._connection, call, body, seen)

    async def _read(self, reply: httpx.Response, request: OpenRequest) -> bytes:
        pieces: list[bytes] = []
        size, rest = 0, aiter(body_of(reply))

        async def read_up_to(most: int) -> bool:
            nonlocal size
            async for piece in rest:
                pieces.append(piece)
                request.hear()
                size += len(piece)
                if size > most:
                    return False
            return True

        if request.call.is_urgent:
            is_whole = await read_up_to(self._most_bytes)
        elif not (is_whole := await read_up_to(LARGE_BYTES)):
            request.pause()
            async with self._large_reads:
                request.hear()
                is_whole = await read_up_to(self._most_bytes)
                request.pause()
                await self._large_replies.wait_for_turn()
        if not is_whole:
            raise _too_large(self._most_bytes)
        return b"".join(pieces)


def _too_large(most_bytes: int) -> errors.InferenceError:
    return errors.InvalidParameters(
        f"The reply is over {most_bytes // 2**20:,} MiB. Ask for less in one request, or raise memory_bytes."
    )


def _whole(connection: ServerConnection, call: InferenceCall, content: bytes, seen: Observation) -> dict[str, Any]:
    assert seen.status is not None
    if seen.status == 200 and call.is_only_stored and (skimmed := call.route.skim(call.body, content)):
        call.content = content
        return skimmed
    if seen.status != 200 or (body := call.route.decode(content)) is None:
        has_retry_after = "retry-after" in seen.reply_headers
        raise error_from_reply(seen.status, connection.without_key(content), has_retry_after=has_retry_after)
    if any(reason in CUT_SHORT for reason in call.route.finish_reasons(body)):
        raise errors.InternalError("The server gave the answer up before its end", 200, body)
    return call.route.with_usage(call.body, body)


async def _stream(
    connection: ServerConnection, request: OpenRequest, content: bytes, seen: Observation, most_bytes: int
) -> dict[str, Any]:
    call = request.call
    chunks = call.route.stream.reader(call.route.count_answers(call.body))
    try:
        async with request.limit, connection.open(call.route.path, content, seen.request_headers) as reply:
            seen.status, seen.reply_headers = reply.status_code, reply.headers
            kind = reply.headers.get("content-type", "").lower()
            if reply.status_code != 200 or kind.startswith(("application/json", "text/html")):
                # A gateway may gather a stream itself.
                whole = _whole(connection, call, await reply.aread(), seen)
                _deliver(call, call.route.stream.as_events(whole), seen)
                return whole
            body: Any = body_of(reply)
            async with aclosing(aiter(body)) as pieces:
                await _read_chunks(pieces, chunks, request, seen, _STREAM_FACTOR * most_bytes)
    except TimeoutError as error:
        if not chunks.is_done:
            raise request.error or error from None
    except (errors.ConnectionLost, errors.RequestTimeout) as error:
        if not chunks.is_done:
            if seen.status == 200 and isinstance(error, errors.ConnectionLost):
                message = f"The stream from {connection.url} was cut after {chunks.count} chunks"
                raise errors.StreamInterrupted(message, 200) from None
            raise
    except errors.InferenceError as error:
        message, body = json.loads(connection.without_key(json.dumps([error.message, error.body]).encode()))
        raise type(error)(message, error.status, body) from None
    chunks.end()
    return call.route.with_usage(call.body, chunks.summary)


async def _read_chunks(
    pieces: AsyncIterator[bytes], chunks: StreamReader, request: OpenRequest, seen: Observation, most_bytes: int
) -> None:
    call, size = request.call, 0
    async for piece in pieces:
        if (size := size + len(piece)) > most_bytes:
            raise _too_large(most_bytes)
        if chunks.is_done:
            continue
        events: list[Event] = []
        try:
            events.extend(chunks.feed(piece))
        finally:
            is_full = events and _deliver(call, events, seen)
        # The comments by which a proxy keeps a connection open are no progress.
        if events:
            request.hear()
        if chunks.is_done:
            request.limit.reschedule(asyncio.get_running_loop().time() + _LINGER_SECONDS)
        elif is_full and call.reader:
            # The time that a slow reader takes is not the server's.
            request.pause()
            await call.reader.until_room()
            request.hear()


def _deliver(call: InferenceCall, events: list[Event], seen: Observation) -> bool:
    assert call.reader
    if call.first_chunk_at is None:
        call.first_chunk_at = time.monotonic()
    seen.chunks += len(events)
    call.chunks += len(events)
    return call.reader.put(events)
