"""Defines the list that `delay_many` returns, and the batch that it leads to."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from forebay.celery_app.results.job import Job
from forebay.celery_app.waiting import WaitTimeout
from forebay.errors import QueueError
from forebay.messages.parse import EnqueueSettings
from forebay.queue.batches import controls
from forebay.queue.batches.deadlines import Deadline
from forebay.queue.connection import Redis, translated_errors

if TYPE_CHECKING:
    from forebay.queue.batches.reports import BatchDetails


class Batch:
    """The jobs of one `delay_many` as a whole. Its methods block, and do what those of `forebay batch` do."""

    def __init__(self, batch_id: str, app: Any) -> None:
        self.id = batch_id
        self._app = app

    def __repr__(self) -> str:
        return f"<Batch: {self.id}>"

    def show(self) -> "BatchDetails":
        """Return its state, counts, tokens, cost, forecast and failures."""
        from forebay.queue.batches.records import read_batch
        from forebay.queue.batches.reports import details_of

        with self._client() as client:
            if (batch := read_batch(client, self.id)) is None:
                raise QueueError(f"The batch {self.id} is not known to this Redis")
            return details_of(client, batch, self._app.settings)

    def pause(self) -> None:
        """Start no more of its jobs. Running ones go on."""
        self._control("pause")

    def resume(self) -> None:
        """End a pause."""
        self._control("resume")

    def cancel(self) -> None:
        """Revoke all of its jobs that have not ended."""
        self._control("cancel")

    def set(self, *, lane: str | None = None, deadline: Deadline | None = None) -> None:
        """Change its lane, or its deadline: text as for the command, a datetime, a timedelta or seconds."""
        self._control("set", lane=lane, deadline=deadline)

    def retry(self) -> int:
        """Run its failed jobs again, and return how many. `job.latest()` leads to each new one."""
        from forebay.messages.retries import retry_jobs_of

        with self._client() as client:
            return retry_jobs_of(client, self.id, EnqueueSettings.of(self._app.settings))

    def _control(self, action: controls.Action, lane: str | None = None, deadline: Deadline | None = None) -> None:
        with self._client() as client:
            controls.control(client, self.id, action, lane=lane, deadline=deadline)

    @contextmanager
    def _client(self) -> Iterator[Redis]:
        with translated_errors(self._app.backend.url):
            yield self._app.backend.client


class JobList(list[Job]):
    """The jobs of a `delay_many`, in the order of its items."""

    batch: Batch | None = None
    """This is None if no job went to the queue, as with no items or with `task_always_eager`."""

    def as_completed(self, timeout: float | None = None, *, progress: bool = False) -> Iterator[Job]:
        """Yield each job once it has ended, when its `get` returns at once. `timeout` is for them all.

        With `progress` it shows a bar on standard error, or in the notebook.
        """
        ended: Iterable[Job] = self._as_they_end(timeout)
        if progress:
            from rich.console import Console
            from rich.progress import MofNCompleteColumn, Progress

            columns = (*Progress.get_default_columns(), MofNCompleteColumn())
            with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
                yield from bar.track(ended, total=len(self), description="Jobs")
        else:
            yield from ended

    def _as_they_end(self, timeout: float | None) -> Iterator[Job]:
        unended: dict[str, list[Job]] = {}
        for job in self:
            if self.batch is None or job.ignored or job._cache:
                yield job
            else:
                unended.setdefault(job.id, []).append(job)
        if not unended:
            return
        try:
            for job_id, meta in self[0].backend.outcomes(set(unended), timeout=timeout):
                for job in unended.pop(job_id):
                    job._maybe_set_cache(meta)
                    yield job
        except WaitTimeout:
            raise WaitTimeout(f"{len(unended):,} of {len(self):,} jobs did not end within {timeout:g} s") from None
