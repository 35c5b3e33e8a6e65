"""Sets up a worker's logs, traces and metrics, and keeps the text of tasks' exceptions out of them."""

import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from billiard.einfo import ExceptionInfo
from celery import signals
from celery.app.defaults import DEFAULT_PROCESS_LOG_FMT

from forebay.celery_app.app import instrument_celery
from forebay.celery_app.exceptions import frames_of, without_text
from forebay.task_context.job import current_job
from forebay.telemetry import tracing
from forebay.telemetry.logs import Formatter
from forebay.worker.monitor import Monitor

T = TypeVar("T")

_ON_TASKS = ("celery.app.trace", "celery.worker.request", "asyncio")
"""These loggers report a task's exception outside its job too."""
_IN_JOBS = ("celery.app.", "celery.backends.", "celery.utils.", "celery.worker.", "forebay.")
"""These loggers are filtered inside a job. `celery.task` is not, since it has what a task logs itself."""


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


def withhold_from_logs() -> None:
    make_record: Callable[..., logging.LogRecord] = logging.getLogRecordFactory()

    def make_private_record(*args: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*args, **options)
        if record.name in _ON_TASKS or (current_job.get() and str(record.name).startswith(_IN_JOBS)):
            _withhold(record)
        return record

    logging.setLogRecordFactory(make_private_record)
    # It has the whole traceback as text, and Celery logs the same failure next.
    warnings.filterwarnings("ignore", "Exception raised outside body", RuntimeWarning)


def _withhold(record: logging.LogRecord) -> None:
    error = record.exc_info[1] if record.exc_info else None
    if error is not None:
        shown = without_text(error)
        record.exc_info = type(shown), shown, shown.__traceback__
        if record.name == "asyncio":
            # The later lines have the repr of the future, with its exception.
            record.msg, record.args = record.getMessage().partition("\n")[0].partition("(")[0], ()
    if isinstance(record.args, tuple):
        record.args = tuple(without_text(each) if isinstance(each, BaseException) else each for each in record.args)
    # Celery's tracer has made text of the exception already. It logs while it handles it, and shares this dict.
    elif isinstance(record.args, dict) and "exc" in record.args:
        error = error or sys.exception()
        record.args["exc"] = repr(without_text(error)) if error else ""
        if "traceback" in record.args:
            record.args["traceback"] = frames_of(error) if error else ""


def withhold_from_spans() -> None:
    """Replace the two handlers by which Celery's instrumentation records an exception with ones that hide its text."""
    from opentelemetry.instrumentation.celery import CeleryInstrumentor

    handlers: Any = CeleryInstrumentor

    def on_failure(sender: Any, einfo: Any, exception: BaseException, **fields: Any) -> None:
        if not isinstance(exception, sender.throws):
            shown = without_text(exception)
            handlers._trace_failure(sender=sender, einfo=ExceptionInfo((type(shown), shown, einfo.tb)), **fields)

    def on_retry(reason: BaseException, **fields: Any) -> None:
        handlers._trace_retry(reason=without_text(reason), **fields)

    for signal, theirs, ours in (
        (signals.task_failure, handlers._trace_failure, on_failure),
        (signals.task_retry, handlers._trace_retry, on_retry),
    ):
        signal.disconnect(theirs)
        signal.connect(ours, weak=False)
