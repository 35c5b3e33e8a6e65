"""A private worker for the built-in tasks."""

import json
import os
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from forebay.local.process import Child, child
from forebay.settings import PREFIX, Settings
from forebay.telemetry import tracing

# -P keeps the working folder off the import path.
COMMAND = [sys.executable, "-P", "-m", "forebay.local.worker_main"]
READY_MARK = "forebay: the private worker is ready"
_SPAN_EXPORT_SECONDS = 4


@asynccontextmanager
async def private_worker(settings: Settings, concurrency: int, on_line: Callable[[str], None]) -> AsyncIterator[Child]:
    values = settings.with_secrets() | {"drain_seconds": 0}
    # It gets its settings whole, and the user's Celery variables are for another app.
    environment = {name: value for name, value in os.environ.items() if not name.startswith((PREFIX, "CELERY_"))}
    async with child(
        COMMAND,
        ready_mark=READY_MARK,
        secret_input=json.dumps({"settings": values, "concurrency": concurrency}),
        grace_seconds=_SPAN_EXPORT_SECONDS if tracing.exporter_names() else 0,
        environment=environment,
        on_line=on_line,
    ) as worker:
        yield worker
