"""The worker's one seat for a suspect. If the worker dies, Redis blames the suspect that it knows to be seated."""

import asyncio
from collections import deque
from collections.abc import Callable

from forebay.runtime.held import RunningJob


class SuspectSlot:
    """Belongs to the job loop. A suspect that rests gives the seat up, since it may be waiting for another suspect."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._holder: RunningJob | None = None
        self._returning: deque[tuple[RunningJob, asyncio.Future[None]]] = deque()
        self._to_resume: list[asyncio.Future[None]] = []

    def take(self, job: RunningJob) -> None:
        self._holder = job

    def free(self, job: RunningJob) -> None:
        """Also withdraws it from the line: another of its coroutines may rest while one waits for the seat."""
        if not job.lease.is_suspect:
            return
        for entry in [entry for entry in self._returning if entry[0] is job]:
            self._returning.remove(entry)
            self._to_resume.append(entry[1])
        if self._holder is job:
            self._holder = None
        self._on_change()

    async def wait_for(self, job: RunningJob) -> None:
        """Return once the job has the seat and Redis knows it."""
        is_known = asyncio.get_running_loop().create_future()
        self._returning.append((job, is_known))
        self._on_change()
        await is_known

    def before_claim(self) -> str | None:
        """The token of the seated job. Jobs are seated only here, so that the claim cannot bring a second one."""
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
