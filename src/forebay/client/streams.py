"""The client's streams. A background task holds the request, so the reader can be on any loop or thread."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import suppress
from typing import Any, Self

from pydantic import BaseModel

from forebay import errors
from forebay.client.answers import typed_answer
from forebay.protocol.chunks import Chunk, Event
from forebay.protocol.events import as_chunk
from forebay.protocol.replies import Usage
from forebay.servers.attempts import Retrier, WaitPolicy
from forebay.servers.call import InferenceCall
from forebay.telemetry import tracing

AwaitOnLoop = Callable[[Coroutine[Any, Any, Any]], Awaitable[Any]]
"""Runs a coroutine on the client's loop, for a caller that awaits."""
BlockOnLoop = Callable[[Coroutine[Any, Any, Any]], Any]
"""Runs a coroutine on the client's loop, for a caller that blocks."""

MOST_BUFFERED = 64
"""With this many chunks unread, nothing more is read from the socket."""
_MOST_BUFFERED_FOR_OTHERS = 100_000
"""The bound while other requests wait for this one's permit. The reader may be waiting for one of them."""
_STALL_SECONDS = 1


class StreamPump:
    """Runs a streamed request and buffers its chunks. It belongs to the client's loop, except for `close`."""

    def __init__(self, retrier: Retrier, call: InferenceCall, policy: WaitPolicy | None = None) -> None:
        self._retrier = retrier
        self._policy = policy
        self._most = MOST_BUFFERED
        self._call = call
        self._events: list[Event] = []
        self._count = 0
        self._task: asyncio.Task[Exception | None] | None = None
        self._news: asyncio.Future[None] | None = None
        self._room: asyncio.Future[None] | None = None
        self._is_closed = False

    def put(self, events: list[Event]) -> bool:
        self._events += events
        self._count += len(events)
        _settle(self._news)
        return len(self._events) >= self._most

    async def until_room(self) -> None:
        self._room = asyncio.get_running_loop().create_future()
        while len(self._events) >= self._most:
            await asyncio.wait([self._room], timeout=_STALL_SECONDS)
            if not self._room.done() and self._retrier.servers.gate.is_contended:
                self._most = _MOST_BUFFERED_FOR_OTHERS

    async def take(self) -> list[Event]:
        """Return the chunks that have come, waiting for one if need be. The list is empty at the end of the answer."""
        if self._task is None and not self._is_closed:
            self._task = asyncio.create_task(self._run())
            self._task.add_done_callback(lambda _: _settle(self._news))
        while self._task and not (self._events or self._task.done()):
            self._news = self._task.get_loop().create_future()
            await self._news
        if self._task is None or self._is_closed or self._task.cancelled():
            raise errors.StreamInterrupted("The stream was closed before its end")
        events, self._events = self._events, []
        _settle(self._room)
        if not events and (error := self._task.result()):
            raise error
        return events

    def close(self) -> None:
        self._is_closed = True
        if self._task and not self._task.done():
            # The loop may be gone by the time that a forgotten stream is collected.
            with suppress(RuntimeError):
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    async def closed(self) -> None:
        self.close()
        if self._task:
            await asyncio.wait([self._task])

    async def _run(self) -> Exception | None:
        """Run the request. It returns its error instead of raising it, since no reader may be left to take it."""
        self._call.reader = self
        try:
            with tracing.span("vllm.stream") as attributes:
                try:
                    reply = await self._retrier.call(self._call, self._policy)
                    attributes["total_tokens"] = sum(self._call.route.usage(reply)[:2])
                finally:
                    attributes["chunks_received"] = self._count
            await self._end()
        except Exception as error:
            return error
        finally:
            self._call.reader = None
        return None

    async def _end(self) -> None:
        """Let a subclass check the finished stream. What it raises reaches the reader after the last chunk."""


class AnswerPump(StreamPump):
    """Also keeps reasoning apart from the text, and ends with an error if the stream held no usable answer."""

    reply: Any

    def __init__(self, retrier: Retrier, call: InferenceCall, schema: type[BaseModel] | None) -> None:
        super().__init__(retrier, call)
        self._schema = schema
        self._gatherer = call.route.stream.gatherer()

    def put(self, events: list[Event]) -> bool:
        for event in events:
            self._gatherer.add(event)
        return super().put(events)

    async def _end(self) -> None:
        self.reply = await typed_answer(self._call, self._gatherer.reply(), self._schema)


def _settle(future: asyncio.Future[None] | None) -> None:
    if future and not future.done():
        future.set_result(None)


class StreamBuffer:
    """Holds the chunks that a reader has yet to take. It closes the request when nothing refers to it any more."""

    def __init__(self, pump: AnswerPump, *, shows_usage: bool) -> None:
        self.pump = pump
        self.usage: Usage | None = None
        self._shows_usage = shows_usage
        self._events: deque[Event] = deque()
        self.is_over = False

    def __del__(self) -> None:
        self.pump.close()

    def add(self, events: list[Event]) -> None:
        self._events.extend(events)
        self.is_over = not events
        if self.is_over:
            self.usage = self.pump.reply.usage

    def next_chunk(self) -> Chunk | None:
        while self._events:
            chunk = as_chunk(self._events.popleft())
            self.usage = chunk.usage or self.usage
            # Usage is always asked for, and a chunk with no choices would surprise whoever did not ask.
            if chunk.choices or self._shows_usage:
                return chunk
        return None

    def skip(self) -> None:
        self._events.clear()

    def reply(self) -> Any:
        return self.pump.reply


class Stream:
    """A streamed reply. The request goes out at the first read, and leaving the loop in any way closes it."""

    def __init__(self, buffer: StreamBuffer, hop: AwaitOnLoop) -> None:
        self._buffer = buffer
        self._hop = hop

    @property
    def usage(self) -> Usage | None:
        """The token counts, once the stream has been read to its end."""
        return self._buffer.usage

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        # Not through `__anext__`, which would cost a coroutine for each chunk.
        try:
            while True:
                while (chunk := self._buffer.next_chunk()) is not None:
                    yield chunk
                if self._buffer.is_over:
                    return
                await self._read()
        finally:
            self._buffer.pump.close()

    async def __anext__(self) -> Chunk:
        while (chunk := self._buffer.next_chunk()) is None:
            if self._buffer.is_over:
                raise StopAsyncIteration
            await self._read()
        return chunk

    async def reply(self) -> Any:
        """Read the stream to its end, and return the reply that the server would have sent whole."""
        while True:
            self._buffer.skip()
            if self._buffer.is_over:
                return self._buffer.reply()
            await self._read()

    async def aclose(self) -> None:
        self._buffer.pump.close()
        with suppress(errors.ConfigurationError):
            await self._hop(self._buffer.pump.closed())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _read(self) -> None:
        try:
            self._buffer.add(await self._hop(self._buffer.pump.take()))
        except asyncio.CancelledError:
            self._buffer.pump.close()
            raise


class BlockingStream:
    """Does what `Stream` does, for code that cannot await."""

    def __init__(self, buffer: StreamBuffer, run: BlockOnLoop) -> None:
        self._buffer = buffer
        self._run = run

    @property
    def usage(self) -> Usage | None:
        return self._buffer.usage

    def __iter__(self) -> Iterator[Chunk]:
        try:
            while chunk := next(self, None):
                yield chunk
        finally:
            self.close()

    def __next__(self) -> Chunk:
        while (chunk := self._buffer.next_chunk()) is None:
            if self._buffer.is_over:
                raise StopIteration
            self._read()
        return chunk

    def reply(self) -> Any:
        while True:
            self._buffer.skip()
            if self._buffer.is_over:
                return self._buffer.reply()
            self._read()

    def close(self) -> None:
        self._buffer.pump.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _read(self) -> None:
        try:
            self._buffer.add(self._run(self._buffer.pump.take()))
        except errors.InferenceError:
            raise
        except BaseException:
            self.close()
            raise
