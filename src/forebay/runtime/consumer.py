"""Celery's consumer, less its habit of logging the whole body of a message that it cannot run."""

import logging
from typing import Any

from celery import signals
from celery.exceptions import NotRegistered
from celery.worker import consumer

from forebay.runtime.held import current_job

logger = logging.getLogger(__name__)


class Consumer(consumer.Consumer):
    def on_unknown_task(self, body: Any, message: Any, exc: Exception) -> None:
        job_id, name = message.headers["id"], message.headers["task"]
        logger.error("Job %s failed: this worker has no task named %r. Is its module imported?", job_id, name)
        if job := current_job.get():
            # Anyone can send any name, and the name is a label of the metrics.
            job.name = "unknown"
        self.app.backend.mark_as_failure(job_id, NotRegistered(name))
        message.reject_log_error(logger, self.connection_errors)
        if self.event_dispatcher:
            self.event_dispatcher.send("task-failed", uuid=job_id, exception=f"NotRegistered({name!r})")
        signals.task_unknown.send(sender=self, message=message, exc=exc, name=name, id=job_id)

    def on_decode_error(self, message: Any, exc: Exception) -> None:
        logger.error("Job %s failed: its message cannot be decoded", message.headers.get("id"))
        message.ack()

    def on_invalid_task(self, body: Any, message: Any, exc: Exception) -> None:
        logger.error("Job %s failed: %s", message.headers.get("id"), exc)
        message.reject_log_error(logger, self.connection_errors)
        signals.task_rejected.send(sender=self, message=message, exc=exc)
