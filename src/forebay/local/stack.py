"""Starts the private Redis, worker and model that a batch needs when there is no shared Redis."""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from forebay.errors import ConfigurationError, InvalidModel, QueueError, ServerUnreachable
from forebay.local.process import Child, Launch, child, free_port
from forebay.local.redis import private_redis
from forebay.local.worker import private_worker
from forebay.protocol.routes import ROUTES
from forebay.settings import ServerSettings, Settings
from forebay.system.extras import require_extra

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONCURRENCY = 2
"""The local model answers one request at a time, so more would only wait there and run into the timeout."""


class StackStopped(QueueError):
    """A private process died, or could not reach what it needs."""

    exit_code = 3


async def run_privately(
    worker: Launch,
    settings: Settings,
    concurrency: int,
    work: Callable[[str], Coroutine[Any, Any, None]],
    *,
    local_model: bool,
) -> None:
    """Start a Redis, and on request a model, and set the worker going. Then run `work` with that Redis's URL."""
    async with AsyncExitStack() as stack:
        children: dict[str, Child] = {}
        changes: dict[str, Any] = {}
        changes["redis_url"], children["Redis"] = await stack.enter_async_context(private_redis())
        if local_model:
            name = settings.model or DEFAULT_MODEL
            url, children["model"] = await stack.enter_async_context(_local_model(name))
            changes |= {"servers": (ServerSettings(url=url),), "server_api_key": None}
            concurrency = min(concurrency, CONCURRENCY)
        if settings.admission.headroom is None:
            # No critical job can reach this Redis.
            changes["admission"] = settings.admission.model_copy(update={"headroom": 0})
        settings = settings.model_copy(update=changes)
        children["worker"] = await _start_worker(stack, worker, settings, concurrency)
        if settings.model:
            await _check_model(settings)

        working = asyncio.create_task(work(changes["redis_url"]))
        try:
            endings: list[asyncio.Task[Any]] = [working, *(child.ended for child in children.values())]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            working.cancel()
            await asyncio.wait([working])
        if not working.cancelled():
            return working.result()
        name, dead = next((name, child) for name, child in children.items() if child.ended.done())
        raise StackStopped(f"The private {name} stopped with status {dead.ended.result()}. The same command resumes.")


async def _check_model(settings: Settings) -> None:
    """Raise if no server offers the model, since a mistyped --model would otherwise fail every row."""
    # It brings the HTTP client, which takes long to import and is needed for nothing else here.
    from forebay.servers.pool import probe_servers

    servers, _ = await probe_servers(settings)
    problems = []
    for route in ROUTES.values():
        try:
            servers.ready_for(route, None)
        except InvalidModel as problem:
            problems.append(problem)
    if len(problems) == len(ROUTES):
        raise ConfigurationError(str(problems[0]))


async def _start_worker(stack: AsyncExitStack, launch: Launch, settings: Settings, concurrency: int) -> Child:
    is_started = False

    def relay(line: str) -> None:
        # What a worker says as it fails to start becomes the error, and is not shown twice.
        if (is_started or settings.startup_wait_seconds) and line and not line.startswith("worker: Warm shutdown"):
            logger.warning("%s", line)

    worker = await stack.enter_async_context(private_worker(launch, settings, concurrency, relay))
    if not await worker.until_ready():
        is_misconfigured = worker.ended.result() == ConfigurationError.exit_code
        raise (ConfigurationError if is_misconfigured else StackStopped)(worker.last_words)
    if not settings.startup_wait_seconds and worker.last_words:
        logger.warning("%s", worker.last_words)
    is_started = True
    return worker


@asynccontextmanager
async def _local_model(model: str) -> AsyncIterator[tuple[str, Child]]:
    """Serve a small real model on the CPU, for a first run without a GPU, and yield its URL."""
    require_extra("local-model", ("transformers", "torch", "uvicorn"), "--local-model needs transformers and torch.")
    logger.warning("Starting %s on the CPU. The first start downloads it.", model)
    port = free_port()
    command = [sys.executable, "-P", "-m", "transformers.cli.transformers", "serve"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32", "--", model]
    environment = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    async with child(command, ready_mark="Uvicorn running on", environment=environment) as server:
        if not await server.until_ready():
            raise ServerUnreachable(f"The local model did not start:\n{server.last_words}")
        yield f"http://127.0.0.1:{port}", server
