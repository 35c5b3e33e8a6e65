"""Streaming a batch through the queue. A bounded window keeps Redis and this process small whatever its size."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Protocol, TypeVar

from forebay.batch.items import Outcome, WorkItem, failure
from forebay.batch.journal import Result
from forebay.errors import InvalidJob, QueueFull
from forebay.queue import producer
from forebay.queue.admin import demand
from forebay.queue.connection import REDIS_ERRORS, connect_async, is_full
from forebay.queue.outages import wait_for_redis
from forebay.queue.records import NewJob
from forebay.queue.scripts import ScriptCall
from forebay.queue.watcher import ResultWatcher
from forebay.system.aio import until_one_ends, wait_at_most
from forebay.telemetry.logs import ThrottledLog

T = TypeVar("T")

WINDOW_ROWS = 4096
WINDOW_BYTES = 64 * 2**20
_MOST_ENDED_BYTES = 8 * 2**20
"""The most bytes of results that wait to be recorded. Vectors take four times that once they are parsed."""
_ROWS_A_CALL = 256
_FEEDING_SECONDS = 0.25
"""Rows that have been read are sent at least this often, since large files are slow to read."""
_GATHER_SECONDS = 0.02
"""Outcomes gather for this long, so that many share one write to disk."""
_SILENCE_SECONDS = 15
_FULL_SECONDS = 0.25
_UNREAD_HOLD_SECONDS = 60


class ResultSink(Protocol):
    """Takes a batch's results. It is a journal in a file, or the gateway's in segments."""

    @property
    def noun(self) -> str: ...

    @property
    def run_id(self) -> str: ...

    def append(self, results: Sequence[Result]) -> None:
        """Store the results durably before returning."""


class Feeder:
    def __init__(
        self,
        redis_url: str,
        capacity: dict[str, int],
        work: Iterator[WorkItem | Result],
        count: int,
        journal: ResultSink,
        on_results: Callable[[Sequence[Result]], None],
        window_bytes: int = WINDOW_BYTES,
        rest_seconds: float = 0,
        fence: Mapping[str, str] | None = None,
        on_retry: Callable[[dict[str, str]], None] = lambda _: None,
    ) -> None:
        """`work` has `count` items. One that needs no job is its result already.

        For a journal that is costly to write, `rest_seconds` is the time between two writes of a few results.
        """
        self._rest_seconds = rest_seconds
        self._fence = fence
        self._on_retry = on_retry
        self._recorded_at = time.monotonic()
        self._client = connect_async(redis_url)
        self._capacity = capacity
        self._redis_url = redis_url
        self._throttled_log = ThrottledLog()
        self._watcher = ResultWatcher(self._client)
        self._work = work
        self._again: deque[WorkItem] = deque()
        self._journal = journal
        self._run_id = journal.run_id
        self._on_results = on_results
        self._window: dict[str, tuple[WorkItem, NewJob]] = {}
        self._spare_bytes = window_bytes
        self._unsent: list[NewJob] = []
        """Jobs in the window that a full queue or Redis has refused. Only recording other rows makes room in Redis."""
        self._unread = count
        self._is_read = False
        self._ended: dict[str, Result | WorkItem] = {}
        self._ended_bytes = 0
        self._has_ended = asyncio.Event()
        self._is_own: dict[str, bool] = {}
        """For each job that Redis has taken, whether it was new there."""

    @property
    def oldest_job_id(self) -> str | None:
        return next(iter(self._window), None)

    async def run(self) -> None:
        """Return when all the work is in the journal."""
        try:
            # The watcher ends only if it crashes, and the rest would then wait for ever.
            await until_one_ends(self._watcher.run(), self._feed_all())
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            try:
                # At Ctrl-C, answers that are already here are not thrown away.
                self._write(self._ended.values())
            finally:
                await self._client.aclose()

    async def _feed_all(self) -> None:
        while self._window or self._again or not self._is_read:
            if self._unsent:
                await wait_at_most(_FULL_SECONDS, self._has_ended.wait())
                await self._record()
                await self._enqueue(self._unsent, first_size=1)
            elif self._has_room():
                await self._feed()
            else:
                await self._wait()
            if self._is_time_to_record():
                await self._record()

    def _has_room(self) -> bool:
        has_more = bool(self._again) or not self._is_read
        return has_more and len(self._window) < WINDOW_ROWS and self._spare_bytes > 0

    def _is_time_to_record(self) -> bool:
        """Return whether to write results now. A quarter of the window never waits, or the servers would run dry."""
        is_much = 4 * len(self._ended) >= len(self._window) or self._ended_bytes >= _MOST_ENDED_BYTES
        return is_much or time.monotonic() >= self._recorded_at + self._rest_seconds

    async def _feed(self) -> None:
        jobs: list[NewJob] = []
        ended: list[Result | WorkItem] = []
        stop_at = time.monotonic() + _FEEDING_SECONDS
        while self._has_room() and len(jobs) + len(ended) < _ROWS_A_CALL and time.monotonic() < stop_at:
            item = self._again.popleft() if self._again else self._next()
            if isinstance(item, dict):
                ended.append(item)
            elif item:
                try:
                    job = item.job()
                except InvalidJob as error:
                    ended.append(_unfit(item, error))
                    continue
                self._window[job.id] = item, job
                self._spare_bytes -= len(job.message)
                jobs.append(job)
        self._write(ended)
        await self._enqueue(jobs)
        self._watcher.watch([job.id for job in jobs], self._hear)

    def _next(self) -> WorkItem | Result | None:
        item = next(self._work, None)
        self._is_read = item is None
        self._unread = 0 if item is None else self._unread - 1
        return item

    async def _enqueue(self, jobs: Sequence[NewJob], first_size: int = _ROWS_A_CALL) -> None:
        """Send jobs to Redis. One that Redis already has, waiting or ended, is left as it is."""
        self._unsent = [job for job in jobs if job.id in self._window]
        size = first_size
        while self._unsent:
            sent = self._unsent[:size]
            verdicts = await self._until_done(producer.enqueue(sent, capacity=self._capacity, fence=self._fence))
            if verdicts is None:
                if size == 1:
                    return
                # The call itself counts as memory in use, so a smaller one may fit.
                size //= 2
                continue
            self._unsent[:size] = refused = self._refused(sent, verdicts)
            if refused:
                self._throttled_log.warn(
                    f"{self._why_refused(verdicts)}, so the {self._journal.noun}s go in as room comes free."
                )
                break
            size = min(2 * size, _ROWS_A_CALL)
        # The rows outside the window are demand too, or the GPUs would be scaled for the window alone.
        unread = max(self._unread, 0) + len(self._unsent)
        await self._until_done(demand.note_unread_rows(self._run_id, unread, _UNREAD_HOLD_SECONDS))

    @staticmethod
    def _why_refused(verdicts: Sequence[producer.EnqueueResult]) -> str:
        is_for_memory = any("maxmemory" in str(verdict) for verdict in verdicts)
        return "Redis is near its maxmemory" if is_for_memory else "The queue is at its capacity"

    def _refused(self, jobs: Sequence[NewJob], verdicts: Sequence[producer.EnqueueResult]) -> list[NewJob]:
        """Return the refused jobs that may fit later, and end those that never will."""
        for job, verdict in zip(jobs, verdicts, strict=True):
            if isinstance(verdict, InvalidJob):
                self._ended[job.id] = _unfit(self._window[job.id][0], verdict)
                self._has_ended.set()
            elif isinstance(verdict, str):
                self._is_own.setdefault(job.id, verdict == "accepted")
        return [job for job, verdict in zip(jobs, verdicts, strict=True) if isinstance(verdict, QueueFull)]

    async def _wait(self) -> None:
        if await wait_at_most(_SILENCE_SECONDS, self._has_ended.wait()):
            await asyncio.sleep(_GATHER_SECONDS)
            return
        self._on_results([])
        # A Redis that restarted without its data has lost the window, and would never say so.
        await self._enqueue([job for _, job in self._window.values()])

    def _hear(self, job_id: str, stored: bytes) -> None:
        if job_id in self._window and (outcome := Outcome.of_stored(job_id, stored)):
            outcome = outcome._replace(is_inherited=not self._is_own.get(job_id, True))
            self._ended[job_id] = self._window[job_id][0].end(outcome)
            self._ended_bytes += len(stored)
            if self._ended_bytes >= _MOST_ENDED_BYTES:
                self._watcher.has_room.clear()
            self._has_ended.set()
        elif job_id in self._window and (setback := Outcome.of_retry(job_id, stored)) and setback.error:
            self._on_retry(setback.error)

    async def _record(self) -> None:
        ended, self._ended, self._ended_bytes = self._ended, {}, 0
        self._watcher.has_room.set()
        self._has_ended.clear()
        if not ended:
            return
        self._recorded_at = time.monotonic()
        self._watcher.unwatch(ended, self._hear)
        for job_id in ended:
            self._spare_bytes += len(self._window.pop(job_id)[1].message)
            self._is_own.pop(job_id, None)
        # Journal first: a crash in between leaves a result to expire, where the other order would ask again.
        self._write(ended.values())
        await self._until_done(producer.forget(ended))

    def _write(self, ended: Collection[Result | WorkItem]) -> None:
        self._again += (each for each in ended if not isinstance(each, dict))
        if results := [each for each in ended if isinstance(each, dict)]:
            self._journal.append(results)
            self._on_results(results)

    async def _until_done(self, call: ScriptCall[T]) -> T | None:
        """Send the call until Redis answers it, and return the reply. None means that Redis is full."""

        async def attempt() -> T | None:
            try:
                return await call.send(self._client)
            except REDIS_ERRORS as error:
                if not is_full(error):
                    raise
            self._throttled_log.warn(
                f"Redis is at its maxmemory, so the {self._journal.noun}s go in as room comes free."
            )
            return None

        return await wait_for_redis(attempt, log_as=self._redis_url)


def _unfit(item: WorkItem, error: InvalidJob) -> Result | WorkItem:
    return item.end(Outcome("", error=failure("invalid_job", str(error))))
