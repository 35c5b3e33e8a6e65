"""Reading a job's answer while a worker runs it."""

import asyncio
import concurrent.futures
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any

from forebay.errors import InvalidJob
from forebay.protocol.chunks import Chunk, Event
from forebay.protocol.replies import typed
from forebay.runtime.pieces import SegmentReader
from forebay.runtime.resting import slot_released, slot_released_blocking
from forebay.runtime.thread_run import shielded
from forebay.runtime.waiting import WaitTimeout, subscription_for


class JobStream:
    """Works with `for` and with `async for`, each from the start. Leaving the loop leaves the job running."""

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
                yield from _chunks(events or self._rest(reader))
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
                for chunk in _chunks(events or self._rest(reader)):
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
        reply = self._job.maybe_throw(propagate=True)
        choices = reply.get("choices") if isinstance(reply, dict) else None
        if not (isinstance(choices, list) and all(isinstance(choice, dict) for choice in choices)):
            raise InvalidJob("Only a chat or a completion can be streamed. Read this job's result with get().")
        return reader.rest_from(reply)


def _chunks(events: list[Event]) -> Iterator[Chunk]:
    """The counts of tokens are in the job's result, so a chunk that has only those is left out."""
    return (typed(Chunk, event) for event in events if event["choices"] or event.get("restarted"))
