"""A private worker for the built-in tasks."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, closing, contextmanager

from forebay.local.process import Child, Launch
from forebay.settings import PREFIX, Settings

# -P keeps the working folder off the import path.
COMMAND = [sys.executable, "-P", "-m", "forebay.local.worker_main"]
READY_MARK = "forebay: the private worker is ready"
_SPAN_EXPORT_SECONDS = 4


@contextmanager
def launched_worker(settings: Settings) -> Iterator[Launch | None]:
    """Start the worker's process if there is no shared Redis. It does its imports while the command does its own."""
    if settings.redis_url:
        yield None
        return
    with closing(launch_worker()) as launch:
        yield launch


def launch_worker() -> Launch:
    # It gets its settings whole, and the user's Celery variables are for another app.
    environment = {name: value for name, value in os.environ.items() if not name.startswith((PREFIX, "CELERY_"))}
    return Launch(COMMAND, environment=environment)


def private_worker(
    launch: Launch, settings: Settings, concurrency: int, on_line: Callable[[str], None]
) -> AbstractAsyncContextManager[Child]:
    from forebay.telemetry import tracing

    values = settings.with_secrets() | {"drain_seconds": 0}
    return launch.followed(
        ready_mark=READY_MARK,
        secret_input=json.dumps({"settings": values, "concurrency": concurrency}),
        grace_seconds=_SPAN_EXPORT_SECONDS if tracing.exporter_names() else 0,
        on_line=on_line,
    )
