"""Defines the `Job` that `delay` returns, with which a caller waits for, streams or revokes a job."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from celery.result import AsyncResult

from forebay.celery_app.results.stream import JobStream
from forebay.celery_app.waiting import WaitTimeout
from forebay.errors import ResultExpired
from forebay.queue.admin.controls import Stage
from forebay.queue.connection import translated_errors
from forebay.queue.producer import find_retries
from forebay.task_context.worker import slot_released

if TYPE_CHECKING:
    from forebay.queue.admin.explain import Explanation


class Job(AsyncResult):
    """Celery's AsyncResult, with a `wait` that can be awaited."""

    async def wait(self, timeout: float | None = None, *, propagate: bool = True) -> Any:
        """Wait for the result as `get` does, without blocking the event loop. A task frees its slot meanwhile."""
        if self.ignored:
            return None
        if self._cache is None:
            try:
                async with slot_released(), asyncio.timeout(timeout):
                    meta = await self.backend.outcome(self.id)
            except TimeoutError:
                raise WaitTimeout(f"Job {self.id} did not end within {timeout:g} s") from None
            self._maybe_set_cache(meta)
        return self.maybe_throw(propagate=propagate)

    def _with_id(self, job_id: str) -> "Job":
        """Return the job of a copy of this one's message."""
        job = type(self)(job_id, backend=self.backend, app=self.app)
        job.ignored = self.ignored
        return job

    def _maybe_reraise_parent_error(self) -> None:
        """Raise the error of an earlier step of the chain. That its result has expired is no failure."""
        for parent in reversed(list(self._parents())):
            with suppress(ResultExpired):
                parent.maybe_throw()

    def stream(self, timeout: float | None = None) -> JobStream:
        """Return the chunks of a job sent with `stream=True`, or that its task emits. `timeout` is for each wait."""
        return JobStream(self, timeout)

    def latest(self) -> "Job":
        """Return the job that has last run this one again from its dead letter, or this one if none has."""
        with translated_errors(self.backend.url):
            (latest,) = find_retries([self.id]).run(self.backend.client)
        return self if latest == self.id else type(self)(latest, backend=self.backend, app=self.app)

    def locate(self) -> Stage:
        """Return `waiting`, `delayed`, `running`, `ended` or `unknown`. Celery's `state` is PENDING until it ends."""
        stage: Stage = self.backend.locate(self.id)
        return stage

    def why(self) -> "Explanation":
        """Return its place in line, when it should start and what holds it back. It prints as `forebay why` does."""
        from forebay.queue.admin.explain import explain

        with translated_errors(self.backend.url):
            return explain(self.backend.client, self.id)
