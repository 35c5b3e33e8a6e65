"""The worker's slots, which bound how many jobs are at work. A job that is only waiting has none."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from forebay.queue.records import FreeSlots, Need
from forebay.task_context.job import RunningJob

_LEAST_CRITICAL_EXTRA = 16
MOST_SUSPENDED = 1000
"""The most jobs of one task and depth that may wait without a slot. Otherwise a backlog of them could fill memory."""


class Slots:
    """Hands out slots. A job is suspended, with no slot, while it waits for a retry, a server or its children."""

    def __init__(self, limit: int, most_bytes: int, on_free: Callable[[], None]) -> None:
        """`most_bytes` bounds the messages of the jobs at work. Critical jobs may have half as much again."""
        self._limit = limit
        self._most_bytes = most_bytes
        self._bytes = 0
        self._suspended_bytes: Counter[Need] = Counter()
        self._on_free = on_free
        self.suspect_slot = SuspectSlot(on_free)
        self._working: set[RunningJob] = set()
        self._critical: set[RunningJob] = set()
        self._reserved = 0
        self._returning: deque[tuple[RunningJob, asyncio.Future[None]]] = deque()
        self._waits: Counter[RunningJob] = Counter()
        self.suspended: Counter[Need] = Counter()
        self.suspended_for_outage: Counter[str] = Counter()
        """How many jobs of each task are waiting for a server to come back."""

    @contextmanager
    def reserve(self, waiting_asks: int = 0) -> Iterator[FreeSlots]:
        """Set the free slots aside for a claim."""
        self._reserved = free = max(self._limit - len(self._working), 0)
        critical = max(self._limit + max(self._limit, _LEAST_CRITICAL_EXTRA) - len(self._working), 0)
        # Tasks that wait for permits would take every slot, and a built-in job whose turn it is would find none.
        for_tasks = max(free - min(waiting_asks, self._limit // 8), 0)
        is_crowded = len(self._working) - len(self._critical) < max(self._limit // 10, 1)
        spare_bytes = self._most_bytes - self._bytes
        # One large job may have passed the bound, and must not take the room of critical ones with it.
        critical_bytes = self._most_bytes // 2 + max(
            spare_bytes, -sum(len(job.lease.message) for job in self._critical)
        )
        try:
            yield FreeSlots(free, for_tasks, critical, critical if is_crowded else free, spare_bytes, critical_bytes)
        finally:
            self._reserved = 0
            self._resume_waiting()

    def has_room_to_suspend(self, need: Need) -> bool:
        return self.suspended[need] < MOST_SUSPENDED and self._suspended_bytes[need] < self._most_bytes

    def take(self, job: RunningJob) -> None:
        self._bytes += len(job.lease.message) * (job not in self._working)
        self._working.add(job)
        if job.lease.lane == "critical":
            self._critical.add(job)

    def free(self, job: RunningJob) -> None:
        self._bytes -= len(job.lease.message) * (job in self._working)
        self._working.discard(job)
        self._critical.discard(job)
        self.suspect_slot.free(job)
        self._resume_waiting()

    @asynccontextmanager
    async def release(self, job: RunningJob, *, for_outage: bool) -> AsyncIterator[None]:
        self._count_wait(job, 1, for_outage)
        self.free(job)
        self._on_free()
        try:
            yield
        except BaseException as error:
            # The job may catch this and go on, but a timeout or a cancellation must not wait for a slot.
            if self._waits[job] == 1 and not job.is_closed:
                self.take(job)
                if job.lease.is_suspect and isinstance(error, Exception):
                    await self.suspect_slot.wait_for(job)
            raise
        finally:
            self._count_wait(job, -1, for_outage)
        if job not in self._waits:
            await self._return(job)

    def _count_wait(self, job: RunningJob, by: int, for_outage: bool) -> None:
        was_suspended = job in self._waits
        self._waits[job] += by
        if not self._waits[job]:
            del self._waits[job]
        change = (job in self._waits) - was_suspended
        self.suspended[job.lease.need] += change
        self._suspended_bytes[job.lease.need] += change * len(job.lease.message)
        self.suspended_for_outage[job.name] += by * for_outage

    async def _return(self, job: RunningJob) -> None:
        if job.lease.is_suspect and not job.is_closed:
            await self.suspect_slot.wait_for(job)
        if job.is_closed:
            return
        if job.lease.lane == "critical":
            self.take(job)
            return
        resumed = asyncio.get_running_loop().create_future()
        self._returning.append((job, resumed))
        self._resume_waiting()
        await resumed

    def _resume_waiting(self) -> None:
        """Give free slots to the jobs that have finished waiting, which go ahead of new ones."""
        while self._returning and len(self._working) + self._reserved < self._limit:
            job, resumed = self._returning.popleft()
            if not resumed.done():
                resumed.set_result(None)
            if not job.is_closed and job not in self._waits:
                self.take(job)


class SuspectSlot:
    """The one slot for a job that may kill its worker, so that Redis knows whom to blame. A suspended job gives it
    up."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._holder: RunningJob | None = None
        self._returning: deque[tuple[RunningJob, asyncio.Future[None]]] = deque()
        self._to_resume: list[asyncio.Future[None]] = []

    def take(self, job: RunningJob) -> None:
        self._holder = job

    def free(self, job: RunningJob) -> None:
        """Free the slot, and stop the job's waiting for it. Another of its coroutines may have been suspended."""
        if not job.lease.is_suspect:
            return
        for entry in [entry for entry in self._returning if entry[0] is job]:
            self._returning.remove(entry)
            self._to_resume.append(entry[1])
        if self._holder is job:
            self._holder = None
        self._on_change()

    async def wait_for(self, job: RunningJob) -> None:
        """Return once the job has the slot and Redis knows that."""
        is_known = asyncio.get_running_loop().create_future()
        self._returning.append((job, is_known))
        self._on_change()
        await is_known

    def before_claim(self) -> str | None:
        """Fill the slot, and return its holder's token. It is filled only here, so the claim cannot bring a second
        job."""
        while self._returning and self._holder in (None, self._returning[0][0]):
            job, is_known = self._returning.popleft()
            self._to_resume.append(is_known)
            if not job.is_closed:
                self._holder = job
        return self._holder.lease.token if self._holder else None

    def after_claim(self) -> None:
        while self._to_resume:
            if not (is_known := self._to_resume.pop()).done():
                is_known.set_result(None)
