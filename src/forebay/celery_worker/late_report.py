"""Has Celery report the end of a built-in job that has run without it: its result, log, events and signals."""

import json
import logging
from functools import partial
from typing import Any

from celery.utils.imports import symbol_by_name
from celery.worker import state
from kombu import Message

from forebay.celery_app.transport import message_for
from forebay.messages.envelope import body_in
from forebay.task_context.job import RunningJob, on_behalf_of
from forebay.worker.engine import Engine

logger = logging.getLogger(__name__)


def report_through_celery(engine: Engine, consumer: Any, job: RunningJob, outcome: Any) -> None:
    """Run the job's task once more, to return or raise `outcome` at once: a reply, its bytes or an exception."""
    job.earlier_run = partial(_replayed, outcome)
    engine.mailbox.put(_execute, engine, consumer, job)


def _replayed(outcome: Any) -> Any:
    if isinstance(outcome, BaseException):
        raise outcome
    return json.loads(outcome) if isinstance(outcome, bytes) else outcome


def _execute(engine: Engine, consumer: Any, job: RunningJob) -> None:
    """Give the job straight to the pool. The consumer would turn it away during a shutdown, or hold it to a rate."""
    try:
        raw, task = message_for(job), consumer.app.tasks[job.name]
        message = Message(
            body_in(raw),
            content_type=raw["content-type"],
            content_encoding=raw.get("content-encoding"),
            headers=raw["headers"],
            properties=raw["properties"],
            delivery_info=raw["properties"]["delivery_info"],
            delivery_tag=raw["properties"]["delivery_tag"],
        )
        about = {"app": consumer.app, "task": task, "hostname": consumer.hostname, "eventer": consumer.event_dispatcher}
        with on_behalf_of(job):
            request = symbol_by_name(task.Request)(message, connection_errors=consumer.connection_errors, **about)
            request.send_event("task-received", name=task.name, args=request.argsrepr, kwargs=request.kwargsrepr)
            state.task_reserved(request)
            request.execute_using_pool(consumer.pool)
    except Exception:
        if job.interrupt is None:
            logger.exception("The end of job %s could not be reported, so it runs again", job.lease.id)
            engine.hand_back(job)
