"""Warns when a task blocks the job loop, and names the task and the line."""

import asyncio
import logging
import sys
import sysconfig
import threading
import traceback
from typing import Any

from forebay.system.aio import LoopThread
from forebay.task_context.job import RunningJob, current_job

logger = logging.getLogger(__name__)

_CHECK_SECONDS = 0.5
_CHECKS_UNTIL_WARNING = 2
_CHECKS_BETWEEN_WARNINGS = 120
_JOB = "Task "
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def asyncio_name(job: RunningJob) -> str:
    return f"{_JOB}{job.name}[{job.lease.id}]"


def named_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    """Create an asyncio task that is named after the current job. It is the job loop's task factory."""
    if not options.get("name") and (job := current_job.get()):
        options["name"] = asyncio_name(job)
    return asyncio.Task(coroutine, loop=loop, **{name: value for name, value in options.items() if value is not None})


class Watchdog(threading.Thread):
    """Checks that the job loop turns. It counts its checks and not the time, so a frozen process accuses no task."""

    def __init__(self, jobs: LoopThread) -> None:
        super().__init__(name="forebay-watchdog", daemon=True)
        self._jobs = jobs
        self._is_stopping = threading.Event()

    def stop(self) -> None:
        self._is_stopping.set()

    def run(self) -> None:
        has_turned = threading.Event()
        has_turned.set()
        checks, last_seen = 0, None
        while not self._is_stopping.wait(_CHECK_SECONDS):
            if has_turned.is_set():
                has_turned.clear()
                self._jobs.call(has_turned.set)
                checks = 0
            running = asyncio.current_task(self._jobs.loop)
            # A loop that is merely busy is at another task each time.
            checks, last_seen = checks + 1 if running is last_seen else 1, running
            if running and checks % _CHECKS_BETWEEN_WARNINGS == _CHECKS_UNTIL_WARNING + 1:
                self._warn(running.get_name(), (checks - 1) * _CHECK_SECONDS)

    def _warn(self, name: str, seconds: float) -> None:
        frame = sys._current_frames().get(self._jobs.thread_id)
        places = [(each.f_code, line) for each, line in traceback.walk_stack(frame)] if frame else []
        own = [(code, line) for code, line in places if not code.co_filename.startswith(_LIBRARIES)]
        where = next((f" in {code.co_name} ({code.co_filename}:{line})" for code, line in own or places), "")
        logger.warning(
            "%s has blocked the event loop for %g s%s. The other jobs keep their leases, but none moves. "
            "Await what blocks, or make the task a plain `def`.",
            name if name.startswith(_JOB) else f"The asyncio task {name!r}",
            seconds,
            where,
        )
