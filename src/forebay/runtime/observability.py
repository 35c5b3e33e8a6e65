"""Tying traces, logs and metrics to Celery."""

import logging
import sys
import threading
from collections.abc import Callable
from contextvars import copy_context
from typing import Any, TypeVar

from celery.app.defaults import DEFAULT_PROCESS_LOG_FMT

from forebay.runtime.held import current_job
from forebay.runtime.monitor import Monitor
from forebay.runtime.withholding import withhold_from_logs, withhold_from_spans
from forebay.telemetry import tracing
from forebay.telemetry.logs import Formatter

T = TypeVar("T")

_instrumenting = threading.Lock()
_is_instrumented = threading.Event()


def observe_worker(worker: Any) -> None:
    app = worker.app
    _format_logs(worker)
    tracing.set_up_from_environment()
    if tracing.is_on():
        instrument_celery()
    if not app.settings.show_exception_text:
        withhold_from_logs()
        if tracing.is_on():
            withhold_from_spans()
    if app.metrics:
        for name in app.tasks:
            if not name.startswith("celery."):
                app.metrics.expect_task(name)
        Monitor(app.settings, app.metrics, lambda: app.amqp.queues.consume_from)


def instrument_celery() -> None:
    if _is_instrumented.is_set():
        return
    from opentelemetry.instrumentation.celery import CeleryInstrumentor

    with _instrumenting:
        instrumentor = CeleryInstrumentor()  # type: ignore[no-untyped-call]
        if not instrumentor.is_instrumented_by_opentelemetry:
            instrumentor.instrument()
        _is_instrumented.set()


def in_callers_trace(send: Callable[[], T], headers: dict[str, Any]) -> T:
    """Send a job so that it continues the current trace. Setting a provider is all that a producer has to do."""
    if not tracing.is_on():
        headers.update(tracing.outgoing_headers())
        return send()
    instrument_celery()
    # The instrumentation leaves its span current if the send fails.
    return copy_context().run(send)


def _format_logs(worker: Any) -> None:
    # httpx logs a line for every request.
    logging.getLogger("httpx").setLevel(logging.WARNING)
    conf = worker.app.conf
    if (
        worker._custom_logging
        or not conf.worker_hijack_root_logger
        or conf.worker_log_format != DEFAULT_PROCESS_LOG_FMT
    ):
        return
    chosen = worker.app.settings.log_format
    is_for_a_person = not worker.logfile and sys.stderr.isatty()
    formatter = Formatter(_job_fields, as_json=chosen == "json" or (chosen == "auto" and not is_for_a_person))
    for name in (None, "celery.task"):
        for handler in logging.getLogger(name).handlers:
            handler.setFormatter(formatter)


def _job_fields() -> dict[str, str]:
    job = current_job.get()
    if job is None:
        return {}
    fields = {"job_id": job.lease.id, "task": job.name, "tenant": job.lease.tenant}
    # For the lines before the job's own span has started.
    return fields | ({"trace_id": job.trace_id} if job.trace_id else {})
