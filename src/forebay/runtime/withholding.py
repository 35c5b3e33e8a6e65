"""Taking the text of tasks' exceptions out of a worker's log records and spans, whoever has set up its handlers."""

import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import signals

from forebay.runtime.held import current_job
from forebay.runtime.privacy import frames_of, without_text

_ON_TASKS = ("celery.app.trace", "celery.worker.request", "asyncio")
"""These loggers tell of a task's exception outside its job too."""
_IN_JOBS = ("celery.app.", "celery.backends.", "celery.utils.", "celery.worker.", "forebay.")
"""Not `celery.task`, which has what a task logs itself."""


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
    """Stand between Celery and the two handlers by which its instrumentation records an exception."""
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
