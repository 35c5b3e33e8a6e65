"""Reading a job's answer while a worker runs it."""

import asyncio
import concurrent.futures
import json
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from functools import partial
from typing import Any

from forebay.celery_app.waiting import WaitTimeout, subscription_for
from forebay.errors import InvalidJob
from forebay.protocol.chunks import REPEATED_FIELDS, RESTARTED, Chunk, Event, event_of, has_content
from forebay.protocol.events import as_chunk
from forebay.protocol.routes import route_of_reply
from forebay.queue import producer
from forebay.queue.outages import wait_for_redis
from forebay.queue.watcher import StreamWatcher
from forebay.task_context.threads import shielded
from forebay.task_context.worker import slot_released, slot_released_blocking


class SegmentReader:
    """Reads a job's stream from Redis, only as fast as its caller takes it. It belongs to its watcher's loop."""

    def __init__(self, job_id: str, watcher: StreamWatcher, outcome: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        self._id = job_id
        self._watcher = watcher
        self._get_outcome = outcome
        self._outcome: asyncio.Task[Any] | None = None
        self._has_news = asyncio.Event()
        self._run = ""
        self._head: Event = {}
        self._count = 0
        self._is_whole = False

    async def take(self) -> list[Event]:
        """Return the next chunks. The list is empty once the job has its outcome and no segment is left."""
        if self._outcome is None:
            self._watcher.watch([self._id], self._on_cue)
            self._outcome = asyncio.create_task(self._get_outcome())
            self._outcome.add_done_callback(self._on_cue)
        while True:
            self._has_news.clear()
            # Looked at first, since all pieces are stored before the outcome is.
            has_ended = self._outcome.done()
            read = partial(producer.read_segments(self._id, self._run, self._count).send, self._watcher.client)
            events = self._events(*await wait_for_redis(read))
            if events or has_ended:
                return events
            await self._has_news.wait()

    @property
    def outcome(self) -> Any:
        return self._outcome and self._outcome.result()

    def rest_from(self, result: Any) -> list[Event]:
        """Return the whole result as events, if the segments had expired, were lost or never existed."""
        return [] if self._is_whole else [*[RESTARTED] * bool(self._count), *as_events(result)]

    def close(self) -> None:
        if self._outcome:
            self._outcome.cancel()
            self._watcher.unwatch([self._id], self._on_cue)

    def _events(self, run: str, segments: list[bytes]) -> list[Event]:
        events = []
        if segments and run != self._run:
            events += [RESTARTED] * bool(self._count)
            self._run, self._count, self._is_whole = run, 0, False
        for segment in segments:
            found = json.loads(segment or "[]")
            if found and not self._count:
                self._head = {name: found[0][name] for name in REPEATED_FIELDS if name in found[0]}
            self._count += 1
            self._is_whole = not segment
            events += [self._head | event for event in found]
        return events

    def _on_cue(self, *_: object) -> None:
        self._has_news.set()


class JobStream:
    """The chunks of a job's answer, for `for` or `async for`. Each loop starts anew, and leaving it stops nothing."""

    def __init__(self, job: Any, timeout: float | None) -> None:
        if job.ignored:
            raise InvalidJob("A job that ignores its result cannot be streamed, since nothing would tell of its end")
        self._job = job
        self._timeout = timeout
        self._subscription = subscription_for(job.backend.url)

    def __iter__(self) -> Iterator[Chunk]:
        reader = self._reader()
        try:
            while True:
                with slot_released_blocking(), shielded():
                    taking = self._take(reader)
                    try:
                        events = taking.result()
                    finally:
                        taking.cancel()
                yield from as_chunks(events or self._rest(reader))
                if not events:
                    return
        finally:
            self._subscription.thread.call(reader.close)

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        reader = self._reader()
        try:
            while True:
                async with slot_released():
                    events = await asyncio.wrap_future(self._take(reader))
                for chunk in as_chunks(events or self._rest(reader)):
                    yield chunk
                if not events:
                    return
        finally:
            self._subscription.thread.call(reader.close)

    def _reader(self) -> SegmentReader:
        return SegmentReader(self._job.id, self._subscription.cues, partial(self._job.backend.outcome, self._job.id))

    def _take(self, reader: SegmentReader) -> concurrent.futures.Future[list[Event]]:
        async def take() -> list[Event]:
            try:
                async with asyncio.timeout(self._timeout):
                    return await reader.take()
            except TimeoutError:
                raise WaitTimeout(f"Job {self._job.id} gave no chunk for {self._timeout:g} s") from None

        return self._subscription.thread.submit(take())

    def _rest(self, reader: SegmentReader) -> list[Event]:
        self._job._maybe_set_cache(reader.outcome)
        return reader.rest_from(self._job.maybe_throw(propagate=True))


def as_events(result: Any) -> list[Event]:
    """Return a job's whole result as a stream."""
    route = route_of_reply(result)
    # A task's own dict may well have `data` or `choices` too.
    if route is None or not (result.keys() & {"model", "usage"} or result.keys() == {"text"}):
        return [] if result is None else [event_of(result)]
    if not route.can_stream:
        raise InvalidJob("Only a job that writes text can be streamed. Read this job's result with get().")
    return route.stream.as_events(result)


def as_chunks(events: list[Event]) -> Iterator[Chunk]:
    """Return the events as chunks, leaving out one that has only the counts of tokens, which are in the result."""
    return (as_chunk(event) for event in events if has_content(event))
