"""How a task's own code streams to whoever reads its job."""

import json
from contextvars import ContextVar
from typing import Any

from pydantic import BaseModel

from forebay.errors import ConfigurationError, InvalidJob
from forebay.protocol.chunks import Chunk, Event, event_of
from forebay.task_context.direct import direct_run
from forebay.task_context.job import current_job
from forebay.task_context.worker import WorkerHandle

MOST_EMITTED = 64 * 2**20
"""The most bytes that one run of a job may emit, since Redis keeps them all until the job has ended."""

eager_events: ContextVar[list[Event] | None] = ContextVar("forebay_eager_events", default=None)
"""Collects what a task emits under `apply`."""


def emit(chunk: Any) -> None:
    """Send a text, a chunk of a model's stream, or any JSON value to the readers of this job's `stream()`.

    It returns at once, in an `async def` task and in a plain one.
    """
    encoded = _encoded(chunk)
    job, worker = current_job.get(), WorkerHandle.running
    if (events := eager_events.get()) is not None:
        events.append(json.loads(encoded))
    elif job and worker:
        job.emitted_bytes += len(encoded)
        if job.emitted_bytes > MOST_EMITTED:
            raise InvalidJob(f"A job can emit up to {MOST_EMITTED // 2**20} MiB")
        worker.emit(job, encoded)
    elif not direct_run.get():
        raise ConfigurationError("emit() works inside a task. A thread that the task starts needs its contextvars.")


def _encoded(chunk: Any) -> bytes:
    if isinstance(chunk, Chunk):
        event = chunk.model_dump(mode="json", exclude_unset=True)
    else:
        event = event_of(chunk.model_dump(mode="json") if isinstance(chunk, BaseModel) else chunk)
    try:
        return json.dumps(event, separators=(",", ":"), allow_nan=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidJob(f"emit takes a text, a chunk or a JSON value: {error}") from None
