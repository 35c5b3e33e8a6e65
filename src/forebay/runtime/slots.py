"""The worker's concurrency: how many jobs are at work, as against merely waiting for something."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from forebay.queue.records import FreeSlots, Need
from forebay.runtime.held import HeldJob
from forebay.runtime.seat import Seat

_LEAST_CRITICAL_EXTRA = 16
MOST_RESTING = 1000
"""For one task and depth. A resting job has no slot, so without this a backlog of them would all end up in memory."""


class Slots:
    """Belongs to the job loop. A job that rests (for a retry, an outage or its children) gives up its slot."""

    def __init__(self, limit: int, most_bytes: int, on_free: Callable[[], None]) -> None:
        """`most_bytes` is for the messages of the jobs at work. Critical jobs may have half as much again."""
        self._limit = limit
        self._most_bytes = most_bytes
        self._bytes = 0
        self._resting_bytes: Counter[Need] = Counter()
        self._on_free = on_free
        self.seat = Seat(on_free)
        self._working: set[HeldJob] = set()
        self._critical: set[HeldJob] = set()
        self._reserved = 0
        self._returning: deque[tuple[HeldJob, asyncio.Future[None]]] = deque()
        self._rests: Counter[HeldJob] = Counter()
        self.resting: Counter[Need] = Counter()
        self.resting_for_outage: Counter[str] = Counter()
        """By task name."""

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
            self._seat_returning()

    def has_room_to_rest(self, need: Need) -> bool:
        return self.resting[need] < MOST_RESTING and self._resting_bytes[need] < self._most_bytes

    def take(self, job: HeldJob) -> None:
        self._bytes += len(job.lease.message) * (job not in self._working)
        self._working.add(job)
        if job.lease.lane == "critical":
            self._critical.add(job)

    def free(self, job: HeldJob) -> None:
        self._bytes -= len(job.lease.message) * (job in self._working)
        self._working.discard(job)
        self._critical.discard(job)
        self.seat.free(job)
        self._seat_returning()

    @asynccontextmanager
    async def rest(self, job: HeldJob, *, for_outage: bool) -> AsyncIterator[None]:
        self._count_rest(job, 1, for_outage)
        self.free(job)
        self._on_free()
        try:
            yield
        except BaseException as error:
            # The job may catch this and go on, but a timeout or a cancellation must not wait for a slot.
            if self._rests[job] == 1 and not job.is_closed:
                self.take(job)
                if job.lease.is_suspect and isinstance(error, Exception):
                    await self.seat.wait_for(job)
            raise
        finally:
            self._count_rest(job, -1, for_outage)
        if job not in self._rests:
            await self._return(job)

    def _count_rest(self, job: HeldJob, by: int, for_outage: bool) -> None:
        was_resting = job in self._rests
        self._rests[job] += by
        if not self._rests[job]:
            del self._rests[job]
        change = (job in self._rests) - was_resting
        self.resting[job.lease.need] += change
        self._resting_bytes[job.lease.need] += change * len(job.lease.message)
        self.resting_for_outage[job.name] += by * for_outage

    async def _return(self, job: HeldJob) -> None:
        if job.lease.is_suspect and not job.is_closed:
            await self.seat.wait_for(job)
        if job.is_closed:
            return
        if job.lease.lane == "critical":
            self.take(job)
            return
        seated = asyncio.get_running_loop().create_future()
        self._returning.append((job, seated))
        self._seat_returning()
        await seated

    def _seat_returning(self) -> None:
        """Jobs that come back go ahead of new ones."""
        while self._returning and len(self._working) + self._reserved < self._limit:
            job, seated = self._returning.popleft()
            if not seated.done():
                seated.set_result(None)
            if not job.is_closed and job not in self._rests:
                self.take(job)
