"""Running a task in the caller's process, as `apply` and eager mode do, with a result that has a job's methods."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import copy_context
from typing import TYPE_CHECKING, Any, Self

from celery.result import EagerResult

from forebay.celery_app.results.stream import as_chunks, as_events
from forebay.protocol.chunks import Chunk, Event
from forebay.queue.admin.controls import Stage
from forebay.task_context.direct import off_the_loop
from forebay.task_context.emitting import eager_events
from forebay.task_context.worker import WorkerHandle

if TYPE_CHECKING:
    from forebay.queue.admin.explain import Explanation


class EagerJob(EagerResult):
    """A job that has run without the queue, and so has ended."""

    _events: list[Event] | None = None

    @classmethod
    def of(cls, apply: Callable[[], EagerResult]) -> "EagerJob":
        """Run Celery's `apply`, and keep what the task emits."""
        events: list[Event] = []
        context = copy_context()
        context.run(eager_events.set, events)
        result = context.run(apply) if WorkerHandle.running else off_the_loop(context, apply)
        if isinstance(result, EagerJob):
            # The task has asked for a retry, and this is its last run.
            return result
        job = cls(*result.__reduce_args__())
        job._events = events
        return job

    def get(self, timeout: float | None = None, propagate: bool = True, **options: Any) -> Any:
        """Return the result. As under a worker, a task may call this for a job that it has sent."""
        return super().get(timeout, propagate, **options | {"disable_sync_subtasks": False})

    async def wait(self, timeout: float | None = None, *, propagate: bool = True) -> Any:
        return self.get(propagate=propagate)

    def stream(self, timeout: float | None = None) -> "_EagerStream":
        return _EagerStream(self)

    def revoke(self, *args: Any, **options: Any) -> None:
        """Do nothing, since a job that has ended keeps its outcome."""

    def latest(self) -> Self:
        return self

    def locate(self) -> Stage:
        return "ended"

    def why(self) -> "Explanation":
        from forebay.queue.admin.explain import Explanation

        return Explanation(id=self.id, stage="ended", outcome=self.state)


class _EagerStream:
    def __init__(self, job: EagerJob) -> None:
        self._job = job

    def __iter__(self) -> Iterator[Chunk]:
        yield from as_chunks(self._job._events or as_events(self._job.get()))
        self._job.get()

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        for chunk in self:
            yield chunk
