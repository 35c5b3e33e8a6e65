"""The worker pool: one event loop for all `async def` tasks, and threads for the rest."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from celery.concurrency.base import BasePool
from celery.worker import state

from forebay.celery_app.canvas import propagate_to_canvas
from forebay.celery_app.task import runs_on_loop
from forebay.celery_worker.execution import Execution, Trace
from forebay.queue.records import Retention
from forebay.task_context.job import RunningJob
from forebay.worker.engine import Engine


class _CeleryHost:
    def __init__(self, backend: Any) -> None:
        self._backend = backend

    @property
    def is_stopping(self) -> bool:
        return state.should_stop is not None

    @property
    def is_terminating(self) -> bool:
        return state.should_terminate is not None

    def exit_with_failure(self) -> None:
        # Celery passes the exit status on only from a warm shutdown.
        state.should_stop = 1

    def propagate_to_canvas(self, job: RunningJob) -> None:
        propagate_to_canvas(self._backend, job)


class Pool(BasePool):
    # A plain task's `get` frees its slot, so it needs no ban.
    task_join_will_block = False
    _engine: Engine | None = None

    def on_start(self) -> None:
        _, name = self.options["initargs"]
        app, dead = self.app, self.app.settings.dead_letters
        ttl, by_group = app.backend.ttl, app.backend.keeps_by_group
        retention = Retention(ttl, dead.keep_seconds, dead.max_jobs, dead.max_bytes, by_group)
        self._engine = Engine(_CeleryHost(app.backend), app.settings, name, self.limit, retention, app.metrics)

    def register_with_event_loop(self, hub: Any) -> None:
        assert self._engine is not None
        hub.add_reader(self._engine.mailbox.fileno(), self._engine.mailbox.empty)

    def apply_async(self, target: Callable[..., Trace], args: Sequence[Any], **options: Any) -> Execution:
        """Start a job. It does not call Celery's method, which logs the job's arguments at the debug level."""
        assert self._engine is not None
        name, _, request, *_ = args
        job = getattr(request["properties"].get("delivery_tag"), "job", None)
        if job:
            request["eta"] = job.eta
        # `--time-limit` and `--soft-time-limit` reach the pool alone.
        for limit in ("timeout", "soft_timeout"):
            options[limit] = options[limit] or self.options[limit]
        execution = Execution(
            self._engine, job, partial(target, *args), runs_on_loop(self.app.tasks[name]), request, options
        )
        execution.start()
        return execution

    def terminate_job(self, pid: int, signal: int | None = None) -> None:
        """Do nothing, since all jobs share one process. Celery goes on to call the execution's own `terminate`."""

    def on_stop(self) -> None:
        if self._engine:
            self._engine.stop(self._engine.settings.drain_seconds)

    def on_terminate(self) -> None:
        if self._engine:
            self._engine.stop(0)
