"""One run of one job, from the pool's taking it to its ending."""

import asyncio
import os
import time
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from billiard.einfo import ExceptionInfo, ExceptionWithTraceback
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded
from celery.worker import state as celery_state

from forebay.runtime.bridge import in_greenlet
from forebay.runtime.engine import Engine
from forebay.runtime.held import HeldJob, current_job, on_behalf_of
from forebay.runtime.threads import ThreadCalls
from forebay.telemetry import tracing

Trace = tuple[int, Any, float]
"""What Celery's tracer returns: whether it failed, the result's repr or the exception, and the time taken."""


class Execution:
    """The task runs on the job loop or in a thread. Celery's callbacks go to the main thread, unless errbacks follow.

    `job` is None for a broadcast, which has no lease.
    """

    def __init__(
        self,
        engine: Engine,
        job: HeldJob | None,
        trace: Callable[[], Trace],
        on_loop: bool,
        headers: dict[str, Any],
        options: dict[str, Any],
    ) -> None:
        self._engine = engine
        self._job = job
        self._trace = trace
        self._on_loop = on_loop
        self._headers = headers
        self._options = options
        self._task: asyncio.Task[None] | None = None
        self._timers: list[asyncio.TimerHandle] = []
        self._thread_calls = ThreadCalls()
        self._is_over = False
        self._is_past_soft_limit = False

    def start(self) -> None:
        if self._job:
            self._job.interrupt = self._interrupt
        self._engine.jobs.call(self._begin)
        self._options["accept_callback"](os.getpid(), time.monotonic())

    def terminate(self, signal: int | None = None) -> None:
        """Celery calls this both to revoke a job and to cancel it at a cold shutdown, which must not lose it."""
        if self._job is None:
            self._engine.jobs.call(self._interrupt)
        elif self._job.lease.id in celery_state.revoked:
            self._engine.end(self._job)
            self._engine.jobs.call(self._interrupt)
        else:
            self._engine.hand_back(self._job)

    def _begin(self) -> None:
        if self._job and self._job.is_closed:
            self._interrupt()
            return
        loop = self._engine.jobs.loop
        self._task = loop.create_task(self._run(), context=Context())
        if soft := self._options.get("soft_timeout"):
            self._timers.append(loop.call_later(soft, self._pass_soft_limit, soft))
        if hard := self._options.get("timeout"):
            self._timers.append(loop.call_later(hard, self._pass_hard_limit, hard))

    async def _run(self) -> None:
        current_job.set(self._job)
        ThreadCalls.current.set(self._thread_calls)
        tracing.pass_through(self._headers)
        try:
            if self._on_loop:
                trace = await in_greenlet(self._trace, self._soft_limit_error)
            else:
                trace = await self._engine.task_threads.run(partial(copy_context().run, self._trace))
        except Reject as rejection:
            trace = _failed_with(rejection)
        except BaseException as error:
            # The tracer lets through sys.exit(), and a cancellation that the task brought on itself.
            if self._conclude():
                self._report_then_end("error_callback", _failed_with(RuntimeError(f"The task raised {error!r}"))[1])
            return
        if not self._conclude():
            return
        if trace[0]:
            self._requeue_if_asked(_cause_of(trace))
            self._report_then_end("callback", trace)
        else:
            if self._job:
                self._job.outcome = "success"
                self._engine.dispatcher.end(self._job)
            self._engine.mailbox.put(self._options["callback"], trace)

    def _conclude(self) -> bool:
        """Say whether this is the first of the ways in which the run can end."""
        was_over, self._is_over = self._is_over, True
        for timer in self._timers:
            timer.cancel()
        if self._job:
            # Breaks the cycle through Celery's request, so that a prompt is freed without waiting for the collector.
            self._job.interrupt = _already_over
        return not was_over

    def _requeue_if_asked(self, error: Any) -> None:
        if self._job and isinstance(error, Reject) and error.requeue:
            self._job.run_again()

    def _report_then_end(self, callback: str, *args: Any) -> None:
        """Celery's callback may store the failure or send errbacks, and those belong in the job's ending."""

        if self._job:
            is_ignored = callback == "callback" and isinstance(_cause_of(args[0]), Ignore)
            self._job.outcome = "ignored" if is_ignored else "failure"

        def report() -> None:
            try:
                with on_behalf_of(self._job):
                    self._options[callback](*args)
            finally:
                if self._job:
                    self._engine.end(self._job)

        if self._job and self._job.request and self._job.request.errbacks:
            # An errback is user code, which may wait out a whole outage; the main thread cannot.
            self._engine.task_threads.run(report)
        else:
            self._engine.mailbox.put(report)

    def _interrupt(self) -> None:
        if self._conclude():
            self._cancel()
            # Only so that Celery stops listing the job as active.
            self._engine.mailbox.put(self._options["callback"], _failed_with(Ignore()))

    def _cancel(self) -> None:
        """A thread cannot be stopped. It is left to run on, with its calls to the model cancelled."""
        if self._task:
            self._task.cancel()
        self._thread_calls.cancel()

    def _pass_soft_limit(self, seconds: float) -> None:
        self._engine.mailbox.put(self._options["timeout_callback"], True, seconds)
        if self._on_loop and self._task:
            self._is_past_soft_limit = True
            self._task.cancel()

    def _soft_limit_error(self) -> BaseException | None:
        if not self._is_past_soft_limit or self._is_over or self._task is None:
            return None
        self._is_past_soft_limit = False
        self._task.uncancel()
        error: BaseException = SoftTimeLimitExceeded()
        return error

    def _pass_hard_limit(self, seconds: float) -> None:
        if self._conclude():
            self._cancel()
            self._report_then_end("timeout_callback", False, seconds)


def _cause_of(trace: Trace) -> Any:
    error = trace[1].exception
    return error.exc if isinstance(error, ExceptionWithTraceback) else error


def _already_over() -> None:
    pass


def _failed_with(error: BaseException) -> Trace:
    try:
        raise error
    except BaseException:
        return 1, ExceptionInfo(internal=True), 0
