"""Continues the current trace in the jobs that a producer sends."""

import threading
from collections.abc import Callable
from contextvars import copy_context
from typing import Any, TypeVar

from forebay.telemetry import tracing

T = TypeVar("T")

_instrumenting = threading.Lock()
_is_instrumented = threading.Event()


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
