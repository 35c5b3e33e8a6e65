"""Celery's consumer and request, changed to reconnect quickly and to keep prompts out of logs and events."""

import logging
import time
import warnings
from contextlib import nullcontext
from typing import Any, ClassVar

from celery import signals
from celery.exceptions import NotRegistered
from celery.worker import consumer, heartbeat, request
from celery.worker.consumer import heart
from celery.worker.state import maybe_shutdown

from forebay.celery_app.canvas import request_of
from forebay.celery_app.exceptions import frames_of, without_text
from forebay.celery_worker.shortcut import Shortcut
from forebay.errors import InvalidJob
from forebay.queue.connection import RECONNECT_SECONDS
from forebay.task_context.job import current_job
from forebay.worker.engine import Engine

logger = logging.getLogger(__name__)


class _Heart(heartbeat.Heart):
    def _send(self, event: str, retry: bool = True) -> Any:
        with Engine.running.jobs_shown() if Engine.running else nullcontext():
            return super()._send(event, retry)


class Heart(heart.Heart):
    """Sends Celery's heartbeats, whose count of active jobs has those of the shortcut too."""

    def start(self, c: Any) -> None:
        c.heart = _Heart(c.timer, c.event_dispatcher, self.heartbeat_interval)
        c.heart.start()


class Consumer(consumer.Consumer):
    class Blueprint(consumer.Consumer.Blueprint):
        default_steps: ClassVar = [
            f"{__name__}:Heart" if step.endswith(":Heart") else step
            for step in consumer.Consumer.Blueprint.default_steps
        ]

    def __init__(self, *args: Any, **options: Any) -> None:
        # Mingling asks the other workers for their revokes, and takes a second. Redis has those already.
        super().__init__(*args, **options | {"without_mingle": True})

    def start(self) -> None:
        if engine := Engine.running:
            shortcut = Shortcut(engine, self)
            engine.shortcut, engine.jobs_shown = shortcut.start, shortcut.shown_to_celery
        super().start()

    def ensure_connected(self, conn: Any) -> Any:
        """Reconnect at a steady pace. Celery backs off to half a minute, during which no job would be claimed."""
        pace = {"interval_start": RECONNECT_SECONDS, "interval_step": 0, "interval_max": RECONNECT_SECONDS}
        conn.ensure_connection(callback=maybe_shutdown, **pace)
        self.first_connection_attempt = False
        return conn

    def register_with_event_loop(self, hub: Any) -> None:
        """Also check every second for a silent Redis. Celery cancels the timer when the connection ends."""
        super().register_with_event_loop(hub)
        hub.call_repeatedly(1, _leave_a_silent_redis, time.monotonic())

    def on_connection_error_after_connected(self, exc: Exception) -> None:
        # It warns that running jobs may be delivered again, which leases rule out.
        warnings.filterwarnings("ignore", message=r"(?s).*cancels all currently executed tasks")
        super().on_connection_error_after_connected(exc)

    def on_unknown_task(self, body: Any, message: Any, exc: Exception) -> None:
        job_id, name = message.headers["id"], message.headers["task"]
        logger.error("Job %s failed: this worker has no task named %r. Is its module imported?", job_id, name)
        if job := current_job.get():
            # Anyone can send any name, and the name is a label of the metrics.
            job.name = "unknown"
        self._fail(message, NotRegistered(name))
        if self.event_dispatcher:
            self.event_dispatcher.send("task-failed", uuid=job_id, exception=f"NotRegistered({name!r})")
        signals.task_unknown.send(sender=self, message=message, exc=exc, name=name, id=job_id)

    def on_decode_error(self, message: Any, exc: Exception) -> None:
        logger.error("Job %s failed: its message cannot be decoded", message.headers.get("id"))
        self._fail(message, InvalidJob("The message cannot be decoded"))

    def on_invalid_task(self, body: Any, message: Any, exc: Exception) -> None:
        logger.error("Job %s failed: %s", message.headers.get("id"), exc)
        self._fail(message, InvalidJob(str(exc)))
        signals.task_rejected.send(sender=self, message=message, exc=exc)

    def _fail(self, message: Any, error: Exception) -> None:
        """Fail the current job, so that its chain, its chord and its errbacks hear of it too."""
        if job := current_job.get():
            self.app.backend.mark_as_failure(job.lease.id, error, request=request_of(job))
        message.reject_log_error(logger, self.connection_errors)


def _leave_a_silent_redis(connected_at: float) -> None:
    """Make Celery reconnect after a timeout. kombu would listen for ever to a master that has been replaced."""
    if Engine.running and Engine.running.dispatcher.timed_out_at > connected_at:
        raise ConnectionError("Redis fell silent")


class WorkerRequest(request.Request):
    _error: BaseException | None = None
    """The exception that `on_failure` is reporting."""

    def __init__(self, message: Any, **options: Any) -> None:
        # Celery decodes the body here, and would have the pool decode it again in case that is another process.
        if not options.get("decoded"):
            options |= {"body": message.payload, "decoded": True}
        super().__init__(message, **options)

    def on_failure(self, exc_info: Any, *args: Any, **options: Any) -> None:
        self._error = exc_info.exception
        try:
            super().on_failure(exc_info, *args, **options)
        finally:
            del self._error

    def send_event(self, type: str, **fields: Any) -> None:  # noqa: A002 (Celery's name)
        """Send an event without the exception's text, since Flower shows it to all who can open it."""
        if "exception" in fields and self._error is not None and not self.app.settings.show_exception_text:
            fields |= {"exception": repr(without_text(self._error)), "traceback": frames_of(self._error)}
        super().send_event(type, **fields)

    def info(self, safe: bool = False) -> Any:
        """Describe the job without its arguments, even when Flower asks for them."""
        return super().info(safe=True)
