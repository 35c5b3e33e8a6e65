"""A job that this worker holds, and how code finds the job that it runs for."""

import asyncio
import itertools
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from forebay.errors import InvalidJob
from forebay.queue.records import JobCommit, Lease, NewJob

MOST_SENT_WITH_COMMIT = 256 * 2**20
"""The most bytes of new jobs in one commit. One that Redis cannot take would hold up all the worker's others."""


class RunningJob:
    """Collects what the job leaves behind, so that the finish script can commit it behind the fence."""

    def __init__(self, lease: Lease, note: Callable[[Lease, bytes], None]) -> None:
        self.lease = lease
        self.commit = JobCommit(lease)
        self.claimed_at = time.monotonic()
        self.note = note
        """Stores a state that comes before the outcome, such as STARTED. Any thread may call it."""
        self.permit_at = lease.server
        """The server of the permit that came with the claim, until that is used or released."""
        self.name = ""
        self.trace_id = ""
        self.eta: str | None = None
        """The eta is hidden from Celery until the job starts, or Celery would wait for it again by its own clock."""
        self.depth = lease.need.depth
        """How many ancestors may be waiting for it."""
        self.outcome = "failure"
        """What the job counts as in the metrics and the totals, unless it runs again."""
        self.error: BaseException | None = None
        """What the task raised. Celery swaps an exception that it cannot pickle for another."""
        self.earlier_run: Callable[[], Any] | None = None
        """Returns or raises what a built-in job has come to already, if Celery gets it only to report that."""
        self.interrupt: Callable[[], None] | None = None
        """Stops the run. It is set once the pool has the job."""
        self.is_closed = False
        """Whether its commit is decided. Whatever it writes after that is dropped."""
        self.emitted_bytes = self.segments = 0
        """What this run has streamed through `emit`."""
        self._sent_bytes = 0
        self._children: dict[str, Iterator[int]] = {}
        self._streams: set[asyncio.Task[Any]] = set()
        self.task: Any = None
        self.request: Any = None
        """Celery finds the task and the request by greenlet, which fails in a child asyncio task or a helper thread."""

    def add_stream(self, stream: asyncio.Task[Any] | None) -> None:
        """Have a stream's task cancelled when the job closes. The job's own code may be busy and not notice."""
        if stream:
            self._streams.add(stream)
            stream.add_done_callback(self._streams.discard)

    def close(self) -> None:
        """Mark the commit as decided and cancel the job's streams. Call it on the job loop."""
        self.is_closed = True
        for stream in self._streams:
            stream.cancel()

    def name_child(self, digest: str) -> uuid.UUID:
        """Return a name that the same call gets in every run of this job. Any thread may call this."""
        repeat = next(self._children.setdefault(digest, itertools.count()))
        lease = self.lease
        return uuid.uuid5(uuid.NAMESPACE_OID, f"{lease.sequence}:{lease.attempts}:{digest}:{repeat}:{lease.id}")

    def send_with_commit(self, job: NewJob) -> None:
        self._sent_bytes += len(job.message)
        if self._sent_bytes > MOST_SENT_WITH_COMMIT:
            self.commit.jobs.clear()
            self._sent_bytes = 0
            raise InvalidJob(
                f"The jobs that follow this one come to over {MOST_SENT_WITH_COMMIT // 2**20} MiB together"
            )
        self.commit.jobs.append(job)

    @property
    def will_run_again(self) -> bool:
        return self.commit.again_in_seconds is not None

    def run_again(self, seconds: float = 0, *, attempt_spent: bool = False, server_died: bool = False) -> None:
        if not self.is_closed:
            self.commit.again_in_seconds = seconds
            self.commit.attempt_spent = attempt_spent
            self.commit.server_died = server_died


current_job: ContextVar[RunningJob | None] = ContextVar("forebay_job", default=None)

in_body: ContextVar[bool] = ContextVar("forebay_in_body", default=False)
"""This is True while the task's own code runs, and False in Celery's code before and after it."""


def fencing_job(job_id: str | None = None) -> RunningJob | None:
    """Return the job whose commit has to carry a write about `job_id`, or None if the write is made at once.

    A task's children are sent at once, since it may wait for them. Writes about its own id (a retry, a result) and all
    that Celery sends around it (links, chain steps, chord counts) go with its commit.
    """
    job = current_job.get()
    return job if job and (job_id == job.lease.id or not in_body.get()) else None


@contextmanager
def behind_the_fence() -> Iterator[None]:
    """Make the block's writes go with the job's commit, even inside the task's own code."""
    token = in_body.set(False)
    try:
        yield
    finally:
        in_body.reset(token)


@contextmanager
def on_behalf_of(job: RunningJob | None) -> Iterator[None]:
    token = current_job.set(job)
    try:
        yield
    finally:
        current_job.reset(token)


def is_in_urgent_job() -> bool:
    job = current_job.get()
    return job is not None and job.lease.lane == "critical"
