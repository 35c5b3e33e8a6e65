"""Streaming rows through the queue. A bounded window keeps Redis and this process small whatever the file's size."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from forebay.batches import results
from forebay.batches.journal import Journal
from forebay.batches.results import Result
from forebay.batches.rows import BadRow, Row
from forebay.client.notices import Notices
from forebay.errors import InvalidJob, QueueFull
from forebay.queue import calls
from forebay.queue.connection import RECONNECT_SECONDS, TROUBLE, OutageLog, connect_async, is_full
from forebay.queue.records import DEFAULT_QUEUE, DEFAULT_TENANT, NewJob
from forebay.queue.scripts import Call
from forebay.queue.watcher import ResultWatcher
from forebay.runtime.intake import Intake
from forebay.runtime.messages import check_size, make_job

T = TypeVar("T")

WINDOW_ROWS = 4096
WINDOW_BYTES = 64 * 2**20
_ROWS_A_CALL = 256
_GATHER_SECONDS = 0.02
"""Outcomes gather for this long, so that many share one write to disk."""
_SILENCE_SECONDS = 15
_FULL_SECONDS = 0.25
_UNREAD_HOLD_SECONDS = 60


class Feeder:
    def __init__(
        self,
        redis_url: str,
        intake: Intake,
        rows: Iterator[Row | BadRow],
        total: int,
        journal: Journal,
        on_results: Callable[[Sequence[Result]], None],
    ) -> None:
        self._client = connect_async(redis_url)
        self._intake = intake
        self._outage = OutageLog(redis_url)
        self._notices = Notices()
        self._watcher = ResultWatcher(self._client)
        self._rows = (row for row in rows if row.line not in journal)
        self._journal = journal
        self._run_id = journal.run_id
        self._on_results = on_results
        self._window: dict[str, tuple[Row, NewJob]] = {}
        self._window_bytes = 0
        self._unsent: list[NewJob] = []
        """In the window, and refused by a full queue or Redis. Only recording the other rows makes room in Redis."""
        self._unread = total - journal.done
        self._is_read = False
        self._ended: dict[str, Result] = {}
        self._has_ended = asyncio.Event()

    async def run(self) -> None:
        """Return when every row is in the journal."""
        watching = asyncio.create_task(self._watcher.run())
        try:
            while self._window or not self._is_read:
                if self._unsent:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._has_ended.wait(), _FULL_SECONDS)
                    await self._record()
                    await self._enqueue(self._unsent, first_size=1)
                elif self._has_room():
                    await self._feed()
                else:
                    await self._wait()
                await self._record()
        finally:
            watching.cancel()
            await asyncio.wait([watching])
            try:
                # At Ctrl-C, answers that are already here are not thrown away.
                self._write(list(self._ended.values()))
            finally:
                await self._client.aclose()

    def _has_room(self) -> bool:
        return not self._is_read and len(self._window) < WINDOW_ROWS and self._window_bytes < WINDOW_BYTES

    async def _feed(self) -> None:
        jobs: list[NewJob] = []
        bad: list[Result] = []
        while self._has_room() and len(jobs) + len(bad) < _ROWS_A_CALL:
            row = next(self._rows, None)
            self._unread = 0 if row is None else self._unread - 1
            if row is None:
                self._is_read = True
            elif isinstance(row, BadRow):
                bad.append(results.of_bad_row(row))
            else:
                try:
                    job = self._job_of(row)
                except InvalidJob as error:
                    bad.append(_unfit(row, error))
                    continue
                self._window[job.id] = row, job
                self._window_bytes += len(job.message)
                jobs.append(job)
        self._write(bad)
        await self._enqueue(jobs)
        self._watcher.watch([job.id for job in jobs], self._hear)

    def _job_of(self, row: Row) -> NewJob:
        job_id = f"row-{self._run_id}-{row.line}"
        job = make_job(
            row.route.task_name, [row.body], job_id=job_id, queue=DEFAULT_QUEUE, lane="batch", tenant=DEFAULT_TENANT
        )
        check_size(len(job.message))
        job.size = self._intake.sizer.measure(row.route, row.body)
        # The message has it now.
        row.body = {}
        return job

    async def _enqueue(self, jobs: Sequence[NewJob], first_size: int = _ROWS_A_CALL) -> None:
        """A job that Redis already has, waiting or ended, is left as it is."""
        self._unsent = [job for job in jobs if job.id in self._window]
        size = first_size
        while self._unsent:
            sent = self._unsent[:size]
            verdicts = await self._until_done(calls.enqueue(sent, capacity=self._intake.capacity))
            if verdicts is None:
                if size == 1:
                    return
                # The call itself counts as memory in use, so a smaller one may fit.
                size //= 2
                continue
            self._unsent[:size] = refused = self._refused(sent, verdicts)
            if refused:
                self._notices.warn("The queue is at its capacity, so the rows go in as room comes free.")
                break
            size = min(2 * size, _ROWS_A_CALL)
        # The rows outside the window are demand too, or the GPUs would be scaled for the window alone.
        unread = self._unread + len(self._unsent)
        await self._until_done(calls.unread(self._run_id, unread, _UNREAD_HOLD_SECONDS))

    def _refused(self, jobs: Sequence[NewJob], verdicts: Sequence[calls.Verdict]) -> list[NewJob]:
        """Those that may fit later. One that never will has ended."""
        for job, verdict in zip(jobs, verdicts, strict=True):
            if isinstance(verdict, InvalidJob):
                self._ended[job.id] = _unfit(self._window[job.id][0], verdict)
                self._has_ended.set()
        return [job for job, verdict in zip(jobs, verdicts, strict=True) if isinstance(verdict, QueueFull)]

    async def _wait(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_SILENCE_SECONDS):
                await self._has_ended.wait()
            await asyncio.sleep(_GATHER_SECONDS)
            return
        self._on_results([])
        # A Redis that restarted without its data has lost the window, and would never say so.
        await self._enqueue([job for _, job in self._window.values()])

    def _hear(self, job_id: str, stored: bytes) -> None:
        if job_id in self._window and (result := results.of_job(self._window[job_id][0], job_id, stored)):
            self._ended[job_id] = result
            self._has_ended.set()

    async def _record(self) -> None:
        ended, self._ended = self._ended, {}
        self._has_ended.clear()
        if not ended:
            return
        self._watcher.unwatch(ended, self._hear)
        for job_id in ended:
            self._window_bytes -= len(self._window.pop(job_id)[1].message)
        # Journal first: a crash in between leaves a result to expire, where the other order would ask again.
        self._write(list(ended.values()))
        await self._until_done(calls.forget(ended))

    def _write(self, batch: Sequence[Result]) -> None:
        if batch:
            self._journal.append(batch)
            self._on_results(batch)

    async def _until_done(self, call: Call[T]) -> T | None:
        """None if Redis is full."""
        while True:
            try:
                reply = await call.send(self._client)
            except TROUBLE as error:
                if is_full(error):
                    self._notices.warn("Redis is at its maxmemory, so the rows go in as room comes free.")
                    return None
                self._outage.failed(error)
                await asyncio.sleep(RECONNECT_SECONDS)
            else:
                self._outage.succeeded()
                return reply


def _unfit(row: Row, error: InvalidJob) -> Result:
    return results.of_bad_row(BadRow(row.line, row.custom_id, "invalid_job", f"line {row.line}: {error}"))
