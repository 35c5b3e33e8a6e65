"""One run of one job, from the moment the pool takes it until its commit."""

import asyncio
import os
import signal
import time
from collections.abc import Callable
from contextvars import Context
from typing import Any

from billiard.einfo import ExceptionInfo, ExceptionWithTraceback
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded

from forebay.task_context.greenlet_bridge import in_greenlet
from forebay.task_context.job import RunningJob, current_job, on_behalf_of
from forebay.task_context.threads import ThreadRun
from forebay.telemetry import tracing
from forebay.worker.engine import Engine
from forebay.worker.watchdog import asyncio_name

Trace = tuple[int, Any, float]
"""What Celery's tracer returns: whether it failed, the result's repr or the exception, and the time taken."""


class _PastHardLimit(BaseException):
    """Stops a task's thread at its hard time limit. The job has already failed by then."""


class Execution:
    """Runs a task on the job loop or in a thread, and makes Celery's callbacks on the main thread.

    `job` is None for a broadcast, which has no lease.
    """

    def __init__(
        self,
        engine: Engine,
        job: RunningJob | None,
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
        self._thread_run = ThreadRun()
        self._is_over = False
        self._has_thread_ended = False
        self._is_past_soft_limit = False

    def start(self) -> None:
        if self._job:
            self._job.interrupt = self._interrupt
        self._engine.jobs.call(self._begin)
        self._options["accept_callback"](os.getpid(), time.monotonic())

    def terminate(self, signal: int | None = None) -> None:
        """Stop the run. At a cold shutdown the job returns to the queue. After a revoke its outcome stands."""
        if self._job is None:
            self._engine.jobs.call(self._interrupt)
        else:
            self._engine.hand_back(self._job)

    def _begin(self) -> None:
        if self._job and self._job.is_closed:
            self._interrupt()
            return
        loop = self._engine.jobs.loop
        self._task = loop.create_task(
            self._run(), name=asyncio_name(self._job) if self._job else None, context=Context()
        )
        if soft := self._options.get("soft_timeout"):
            self._timers.append(loop.call_later(soft, self._pass_soft_limit, soft))
        if hard := self._options.get("timeout"):
            self._timers.append(loop.call_later(hard, self._pass_hard_limit, hard))

    async def _run(self) -> None:
        current_job.set(self._job)
        ThreadRun.current.set(self._thread_run)
        tracing.pass_through(self._headers)
        try:
            if self._on_loop:
                trace = await in_greenlet(self._trace, self._soft_limit_error)
            else:
                trace = await self._engine.task_threads.run(self._trace_in_thread)
        except Reject as rejection:
            trace = _failed_with(rejection)
        except BaseException as error:
            # The tracer lets through sys.exit(), and a cancellation that the task brought on itself.
            if self._conclude():
                self._report_then_end("error_callback", _failed_with(RuntimeError(f"The task raised {error!r}"))[1])
            return
        if trace[0]:
            # Celery's copy of the traceback is half a megabyte, in a cycle, and too few objects to start the collector.
            trace[1].tb = _cause_of(trace).__traceback__
        if not self._conclude():
            return
        if trace[0]:
            self._requeue_if_asked(_cause_of(trace))
            self._report_then_end("callback", trace)
        else:
            if self._job:
                self._job.outcome = "success"
                # The request leads back to the job, so the two would wait for the collector, with the arguments.
                self._job.task = self._job.request = None
                self._engine.dispatcher.end(self._job)
            self._engine.mailbox.put(self._options["callback"], trace)

    def _trace_in_thread(self) -> Trace:
        try:
            return self._trace()
        finally:
            # A loop that was blocked gets to the time limit before it hears of this.
            self._has_thread_ended = True

    def _conclude(self) -> bool:
        """Mark the run as over, and return whether this call was the first to do so."""
        was_over, self._is_over = self._is_over, True
        for timer in self._timers:
            timer.cancel()
        if self._job:
            # Breaks the cycle through Celery's request, so that a prompt is freed without waiting for the collector.
            self._job.interrupt = _already_over
        return not was_over

    def _requeue_if_asked(self, error: Any) -> None:
        if self._job and isinstance(error, Reject) and error.requeue and not self._job.will_run_again:
            # The task itself has asked for a new start, so the next run does not find this one's children.
            self._job.run_again(attempt_spent=True)

    def _report_then_end(self, callback: str, *args: Any) -> None:
        """Make Celery's callback and then end the job, since what the callback stores or sends belongs in the
        commit."""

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

        self._engine.mailbox.put(report)

    def _interrupt(self) -> None:
        if self._conclude():
            self._cancel()
            self._engine.mailbox.put(self._tell_celery_of_interruption)

    def _tell_celery_of_interruption(self) -> None:
        """Update Celery's list of active jobs, its events and its signals. The job is closed, so nothing is stored."""
        callback = self._options["callback"]
        if self._job and self._job.outcome == "revoked":
            with on_behalf_of(self._job):
                callback.__self__._announce_revoked("terminated", True, signal.SIGTERM, False)
        else:
            callback(_failed_with(Ignore()))

    def _cancel(self) -> None:
        """Cancel the task. A thread cannot be stopped, so it runs on with its calls to the model cancelled."""
        if self._task:
            self._task.cancel()
        self._thread_run.cancel_calls()

    def _pass_soft_limit(self, seconds: float) -> None:
        self._engine.mailbox.put(self._options["timeout_callback"], True, seconds)
        if self._on_loop and self._task:
            self._is_past_soft_limit = True
            self._task.cancel()
        else:
            self._thread_run.raise_in_body(SoftTimeLimitExceeded)

    def _soft_limit_error(self) -> BaseException | None:
        if not self._is_past_soft_limit or self._is_over or self._task is None:
            return None
        self._is_past_soft_limit = False
        self._task.uncancel()
        error: BaseException = SoftTimeLimitExceeded()
        return error

    def _pass_hard_limit(self, seconds: float) -> None:
        if not self._has_thread_ended and self._conclude():
            if self._job:
                # The task may yet end or fail while it is being stopped, and would send its own links or errbacks.
                self._job = self._engine.dispatcher.start_over(self._job)
            self._thread_run.raise_in_body(_PastHardLimit)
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
