"""Sends a single built-in job as a copy of an earlier one, which takes a fraction of the time that Celery needs."""

import os
from functools import partial
from typing import Any, NamedTuple

from celery._state import get_current_task
from celery.app.defaults import DEFAULTS

from forebay.celery_app.bulk import built_by_celery, gathered, send_or_resend
from forebay.celery_app.groups import group_members
from forebay.celery_app.results.job import Job
from forebay.messages.build import MessageTemplate
from forebay.messages.parse import EnqueueSettings
from forebay.queue import producer
from forebay.queue.records import NewJob
from forebay.task_context.job import current_job
from forebay.telemetry import tracing

_COPIED_OPTIONS = frozenset(("tenant", "lane"))
_MOST_PATTERNS = 1024


class _Pattern(NamedTuple):
    template: MessageTemplate
    first: Job


class Copier:
    """Keeps a message of one task for each tenant and lane, for as long as the app and the task stay as they are."""

    def __init__(self, task: Any) -> None:
        self._task = task
        self._patterns: dict[tuple[Any, Any], _Pattern] = {}
        self._state: tuple[Any, ...] = ()
        self._is_plain = False

    def send(self, args: list[Any], options: dict[str, Any]) -> Job | None:
        """Send the job, or return None if only Celery can."""
        is_nested = (
            current_job.get() or get_current_task() or gathered.get() is not None or group_members.get() is not None
        )
        is_named = options.keys() <= _COPIED_OPTIONS and all(isinstance(each, str) for each in options.values())
        if is_nested or not is_named or tracing.is_on() or tracing.outgoing_headers() or not self._may_copy():
            return None
        key = options.get("tenant"), options.get("lane")
        if pattern := self._patterns.get(key):
            new = pattern.template.copy(args, {}, None)
            job = pattern.first._with_id(new.id)
        else:
            job, (made,) = built_by_celery(partial(self._task.apply_async, args, **options))
            new, template = made.job, MessageTemplate(made.message, made.job, self._enqueue_settings)
            if len(self._patterns) >= _MOST_PATTERNS:
                self._patterns.clear()
            # The caller's own job would keep its result in memory here.
            self._patterns[key] = _Pattern(template, job._with_id(job.id))
        self._enqueue(new)
        return job

    def _may_copy(self) -> bool:
        task, app = self._task, self._task.app
        conf = app.conf
        state = os.getpid(), app.settings, app.amqp.router, [*map(id, conf.maps)], conf.changes, vars(task)
        if state != self._state:
            self._patterns, self._enqueue_settings = {}, EnqueueSettings.of(app.settings)
            retries = (
                conf.task_publish_retry and conf.task_publish_retry_policy == DEFAULTS["task_publish_retry_policy"]
            )
            varies = conf.task_always_eager or conf.task_compression or conf.task_routes or task.expires
            self._is_plain = bool(retries and not (varies or getattr(task, "compression", None)))
            self._state = *state[:4], dict(conf.changes), dict(vars(task))
        return self._is_plain and task._sends_alike()

    def _enqueue(self, job: NewJob) -> None:
        enqueue = partial(producer.enqueue, [job], capacity=self._enqueue_settings.capacity)
        if isinstance(verdict := send_or_resend(self._task.backend, enqueue)[0], Exception):
            raise verdict
