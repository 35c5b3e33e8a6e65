"""Runs built-in jobs on the job loop alone, without Celery's consumer and tracer, where nobody can tell.

A job goes through Celery if it is part of a canvas or has a limit, or if a signal's handler, an event or a span could
see it. So does one that has failed, to have that reported.
"""

import asyncio
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context
from datetime import datetime
from typing import Any

import msgspec
from celery import signals
from celery.app import trace
from celery.worker import state, strategy

from forebay.celery_app.backend import LARGEST_RESULT
from forebay.celery_app.builtin import InferenceTask
from forebay.celery_app.task import is_unwrapped
from forebay.celery_worker.late_report import report_through_celery
from forebay.messages.envelope import decoded_body, has_type_mark
from forebay.messages.parse import DEPTH_HEADER, HIDDEN, REQUEST_ID_HEADER, VERBATIM_HEADER
from forebay.protocol.routes import ROUTES
from forebay.task_context.job import RunningJob, current_job
from forebay.telemetry import tracing
from forebay.worker.engine import Engine
from forebay.worker.watchdog import asyncio_name

_LARGEST_MESSAGE = 256 * 2**10
"""A larger one is decoded on the main thread, where an urgent job can go between two of them."""
_SIGNALS = (
    signals.task_received,
    signals.task_prerun,
    signals.task_postrun,
    signals.task_success,
    signals.task_revoked,
)
_TASK_OPTIONS = ("rate_limit", "time_limit", "soft_time_limit", "ignore_result", "track_started")
_HOOKS = frozenset(("run", "__call__", "before_start", "on_success", "after_return"))
_HEADERS_FOR_CELERY = ("group", "compression", "expires", "ignore_result", "shadow", "stamped_headers")


class _Properties(msgspec.Struct):
    body_encoding: str
    delivery_info: msgspec.Raw


class _Message(msgspec.Struct, rename={"content_type": "content-type"}):
    body: str
    content_type: str
    headers: dict[str, Any]
    properties: _Properties


_decode_message = msgspec.json.Decoder(_Message).decode
_decode_body = msgspec.json.Decoder(tuple[tuple[Any], dict[str, Any], dict[str, Any]]).decode


class Shortcut:
    """Starts the jobs that need no Celery. It belongs to the job loop."""

    def __init__(self, engine: Engine, consumer: Any) -> None:
        self._engine = engine
        self._consumer = consumer
        self._app = app = consumer.app
        self._active: dict[RunningJob, _Active] = {}
        self._timezone = app.timezone
        is_plain = is_unwrapped(trace.build_tracer) and not (app.conf.task_annotations or app.conf.result_extended)
        is_plain &= not (consumer.pool.options["timeout"] or consumer.pool.options["soft_timeout"])
        tasks = {route.name: app.tasks[route.task_name] for route in ROUTES.values() if is_plain}
        self._tasks = {kind: task for kind, task in tasks.items() if _is_as_built(task)}

    def start(self, jobs: list[RunningJob]) -> list[RunningJob]:
        """Start those of the jobs that can go this way, and return the rest."""
        if self._is_watched():
            return jobs
        kinds = {job.lease.need.kind for job in jobs}.intersection(self._tasks)
        tasks = {kind: self._tasks[kind] for kind in kinds if not _has_options(self._tasks[kind])}
        return [job for job in jobs if not ((task := tasks.get(job.lease.need.kind)) and self._start(task, job))]

    @contextmanager
    def shown_to_celery(self) -> Iterator[None]:
        """Have the running jobs among Celery's active ones for the length of a block on the main thread."""
        shown = [each for each in list(self._active.values()) if state.requests.setdefault(each.id, each) is each]
        state.active_requests.update(shown)
        try:
            yield
        finally:
            for each in shown:
                state.task_ready(each)

    def _is_watched(self) -> bool:
        events = self._consumer.event_dispatcher
        sends_events = events and events.enabled and (not events.groups or "task" in events.groups)
        return bool(sends_events or any(signal.receivers for signal in _SIGNALS) or tracing.is_on())

    def _start(self, task: InferenceTask, job: RunningJob) -> bool:
        if len(job.lease.message) > _LARGEST_MESSAGE:
            return False
        try:
            message = _decode_message(job.lease.message)
            body = decoded_body(message.body, message.properties.body_encoding)
            (request,), fields, canvas = _decode_body(body)
        except (ValueError, RecursionError):
            return False
        headers = message.headers
        is_plain = message.content_type == "application/json" and not has_type_mark(body)
        needs_celery = any(canvas.values()) or any(map(headers.get, _HEADERS_FOR_CELERY))
        if needs_celery or any(headers.get("timelimit") or ()) or not is_plain or headers.get("task") != task.name:
            return False
        job.name, job.depth = task.name, headers.get(DEPTH_HEADER) or 0
        job.trace_id = str(headers.get("traceparent", ""))[3:35]
        self._active[job] = _Active(job, message.properties.delivery_info, self._consumer.hostname, self._app)
        running = asyncio.Task(
            self._run(task, job, headers, request, fields), name=asyncio_name(job), context=Context()
        )
        job.interrupt = lambda: self._stop(job, running)
        return True

    def _stop(self, job: RunningJob, running: asyncio.Task[None]) -> None:
        self._active.pop(job, None)
        running.cancel()

    async def _run(self, task: InferenceTask, job: RunningJob, headers: Any, request: Any, fields: Any) -> None:
        current_job.set(job)
        tracing.pass_through(headers)
        _log(strategy.logger, trace.LOG_RECEIVED, job, eta=None)
        reply: Any = None
        error = None
        try:
            call = task.call_for(request, fields, headers.get(REQUEST_ID_HEADER))
            call.is_only_stored = not self._app.settings.record.path
            reply = await self._engine.answer(job, call, is_verbatim=bool(headers.get(VERBATIM_HEADER)))
            reply = call.content or reply
            outcome = self._outcome(job, headers, reply)
        except (Exception, asyncio.CancelledError) as caught:
            error, outcome = caught if reply is None else None, None
        job.interrupt = None
        self._active.pop(job, None)
        if job.is_closed:
            return
        if outcome is None or self._is_watched():
            report_through_celery(self._engine, self._consumer, job, error or reply)
            # Its traceback leads back to this frame, and the cycle would keep the prompt in memory.
            del error
            return
        job.commit.results[job.lease.id], job.outcome = outcome, "success"
        state.total_count[job.name] += 1
        state.all_total_count[0] += 1
        self._engine.dispatcher.end(job)
        _log(trace.logger, trace.LOG_SUCCESS, job, return_value="...", runtime=time.monotonic() - job.claimed_at)

    def _outcome(self, job: RunningJob, headers: dict[str, Any], reply: Any) -> bytes | None:
        """Return the result as Celery's backend would store it, or None if that has to refuse it or mark it."""
        result = msgspec.Raw(reply) if isinstance(reply, bytes) else reply
        meta: dict[str, Any] = {"status": "SUCCESS", "result": result, "traceback": None, "children": []}
        meta["date_done"] = datetime.now(self._timezone).isoformat()
        if parent := headers.get("parent_id"):
            meta["parent_id"] = parent
        meta["task_id"] = job.lease.id
        payload = msgspec.json.encode(meta)
        is_plain = isinstance(reply, bytes) or not has_type_mark(payload)
        return payload if is_plain and len(payload) <= LARGEST_RESULT else None


def _has_options(task: Any) -> bool:
    return any(getattr(task, option) for option in _TASK_OPTIONS)


def _is_as_built(task: Any) -> bool:
    is_own_class = type(task).__bases__ == (InferenceTask,) and _HOOKS.isdisjoint({*vars(task), *vars(type(task))})
    return is_own_class and all(is_unwrapped(getattr(InferenceTask, hook)) for hook in _HOOKS - {"run", "__call__"})


class _Active:
    """Stands for a running job where Celery lists its requests."""

    def __init__(self, job: RunningJob, delivery_info: msgspec.Raw, hostname: str, app: Any) -> None:
        self.id, self.name = job.lease.id, job.name
        self.task = app.tasks[job.name]
        self._delivery_info = delivery_info
        self._hostname = hostname
        self._started = time.time()

    def terminate(self, pool: Any, signal: Any = None) -> None:
        self.task.backend.mark_as_revoked(self.id, "terminated")

    def info(self, safe: bool = False) -> dict[str, Any]:
        names = {"id": self.id, "name": self.name, "type": self.name, "args": HIDDEN, "kwargs": HIDDEN}
        place = {"hostname": self._hostname, "worker_pid": os.getpid()}
        delivery = {"priority": 0, "redelivered": False} | msgspec.json.decode(self._delivery_info)
        return names | place | {"time_start": self._started, "acknowledged": False, "delivery_info": delivery}


def _log(logger: logging.Logger, line: str, job: RunningJob, **more: Any) -> None:
    if logger.isEnabledFor(logging.INFO):
        context = {"id": job.lease.id, "name": job.name, "args": HIDDEN, "kwargs": HIDDEN, **more}
        logger.info(line, context, extra={"data": context})
