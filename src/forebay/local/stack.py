"""Starts the private Redis, worker and model that a batch needs when there is no shared Redis."""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing, suppress
from typing import TYPE_CHECKING, Any

from forebay.errors import ConfigurationError, InvalidModel, QueueError, ServerUnreachable
from forebay.local.process import Child, Launch, child, free_port
from forebay.local.redis import private_redis
from forebay.local.worker import launch_worker, private_worker
from forebay.protocol.routes import ROUTES
from forebay.queue.admin.status import read_brief_status
from forebay.queue.connection import REDIS_ERRORS, connect
from forebay.settings import ServerSettings, Settings
from forebay.system.aio import LoopThread
from forebay.system.extras import require_extra

if TYPE_CHECKING:
    from forebay.servers.pool import ServerPool

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONCURRENCY = 2
"""The local model answers one request at a time, so more would only wait there and run into the timeout."""


class StackStopped(QueueError):
    """A private process died, or could not reach what it needs."""

    exit_code = 3


class PrivateStack:
    """Runs its processes from a thread of its own, so that they can serve one run after another."""

    def __init__(self, launch: Launch | None = None) -> None:
        """`launch` is a worker's process that has been started ahead."""
        self.redis_url: str | None = None
        self.settings: Settings | None = None
        """Those that its running worker was given."""
        self._launch = launch
        self._thread = LoopThread("forebay-stack")
        self._redis, self._worker = ExitStack(), ExitStack()
        self._children: dict[str, Child] = {}
        self._terms = (0, False)

    def warm_up(self) -> None:
        """Have a worker do its imports while the caller reads its input."""
        if not (self._launch or self.settings):
            self._launch = launch_worker()

    def start(self, settings: Settings, concurrency: int, *, local_model: bool) -> str:
        """Start what does not run yet, or not as it is needed, and return the URL of its Redis."""
        if "Redis" not in self._children or self._children["Redis"].ended.done():
            self._redis.close()
            self.stop_worker()
            self.redis_url, self._children["Redis"] = self._redis.enter_context(self._thread.entered(private_redis()))
        assert self.redis_url is not None
        is_alive = not any(child.ended.done() for child in self._children.values())
        may_do = is_alive and (self.settings, self._terms) == (settings, (concurrency, local_model))
        if may_do and (local_model or self._thread.submit(_is_up_to_date(self.redis_url, settings)).result()):
            return self.redis_url
        self.stop_worker()
        launch, self._launch = self._launch or launch_worker(), None
        self._worker.callback(launch.close)
        running = self._running(launch, settings, concurrency, local_model=local_model)
        self._worker.enter_context(self._thread.entered(running))
        self.settings, self._terms = settings, (concurrency, local_model)
        return self.redis_url

    async def watch(self) -> None:
        """Raise StackStopped once a process has died. Any loop may await this."""

        async def until_one_dies() -> None:
            await asyncio.wait([child.ended for child in self._children.values()], return_when=asyncio.FIRST_COMPLETED)
            name, dead = next((name, child) for name, child in self._children.items() if child.ended.done())
            raise StackStopped(
                f"The private {name} stopped with status {dead.ended.result()}. The same command resumes."
            )

        await asyncio.wrap_future(self._thread.submit(until_one_dies()))

    def stop_worker(self) -> None:
        """End the worker and the model, and empty Redis, so that the next worker inherits nothing."""
        had_one, self.settings = "worker" in self._children, None
        self._worker.close()
        self._children = {name: child for name, child in self._children.items() if name == "Redis"}
        if had_one and self.redis_url:
            with suppress(*REDIS_ERRORS), connect(self.redis_url) as client:
                client.flushall()

    def close(self) -> None:
        with closing(self._thread), self._redis, self._worker:
            if self._launch:
                self._launch.close()

    @asynccontextmanager
    async def _running(
        self, launch: Launch, settings: Settings, concurrency: int, *, local_model: bool
    ) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            changes: dict[str, Any] = {"redis_url": self.redis_url}
            if local_model:
                name = settings.model or DEFAULT_MODEL
                url, self._children["model"] = await stack.enter_async_context(_local_model(name))
                changes |= {"servers": (ServerSettings(url=url),), "server_api_key": None}
                concurrency = min(concurrency, CONCURRENCY)
            if settings.admission.headroom is None:
                # No critical job can reach this Redis.
                changes["admission"] = settings.admission.model_copy(update={"headroom": 0})
            settings = settings.model_copy(update=changes)
            self._children["worker"] = await _start_worker(stack, launch, settings, concurrency)
            if settings.model:
                _check_model(await _probed(settings))
            yield


async def _probed(settings: Settings) -> "ServerPool":
    # It brings the HTTP client, which takes long to import and is needed for nothing else here.
    from forebay.servers.pool import probe_servers

    return (await probe_servers(settings))[0]


async def _is_up_to_date(redis_url: str, settings: Settings) -> bool:
    """Return whether the worker knows the servers as they are now. One may have gone, or have another model."""
    servers = (await _probed(settings)).all
    offered = {server.url: sorted(server.catalog.models or ()) for server in servers if server.catalog}
    with connect(redis_url) as client:
        reports = [server for worker in read_brief_status(client).workers for server in worker.servers]
    return bool(offered) and offered == {each.url: sorted(each.models) for each in reports if each.is_ready}


def _check_model(servers: "ServerPool") -> None:
    """Raise if no server offers the model, since a mistyped --model would otherwise fail every row."""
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
