"""A process that is started again whenever it ends."""

import asyncio
import logging
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress

from forebay.errors import QueueError
from forebay.local.process import Child

logger = logging.getLogger(__name__)

STOP_SECONDS = 5
"""The time that a service gets to stop, beyond any for its running work."""
_FIRST_REST_SECONDS = 0.5
_LONGEST_REST_SECONDS = 30


class StartFailed(QueueError):
    """A service ended before it was first ready, and has printed why."""

    def __init__(self, name: str, status: int) -> None:
        super().__init__(f"The {name} did not start.")
        self.status = status


class Service:
    def __init__(self, name: str, start: Callable[[], AbstractAsyncContextManager[Child]], stop_seconds: float) -> None:
        """`stop_seconds` is how long the process has between SIGTERM and SIGKILL."""
        self._name = name
        self._start = start
        self._stop_seconds = stop_seconds
        self._is_ready = asyncio.Event()

    async def until_ready(self) -> None:
        await self._is_ready.wait()

    async def run(self) -> None:
        """Keep the process running until this is cancelled, and then stop it."""
        rest = _FIRST_REST_SECONDS
        while True:
            started_at = time.monotonic()
            status = await self._run_once()
            if not self._is_ready.is_set():
                raise StartFailed(self._name, status)
            if time.monotonic() - started_at > _LONGEST_REST_SECONDS:
                rest = _FIRST_REST_SECONDS
            logger.warning("The %s ended with status %d, and starts again in %g s.", self._name, status, rest)
            await asyncio.sleep(rest)
            rest = min(2 * rest, _LONGEST_REST_SECONDS)

    async def _run_once(self) -> int:
        async with self._start() as process:
            try:
                if await process.until_ready():
                    self._is_ready.set()
                return await asyncio.shield(process.ended)
            finally:
                await process.stop(self._stop_seconds)


@asynccontextmanager
async def running(*services: Service) -> AsyncIterator[None]:
    """Enter the block once all are ready, and stop them together at its end. An error of one ends the block."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(service.run()) for service in services]
        for service in services:
            await service.until_ready()
        yield
        for task in tasks:
            task.cancel()


def relay(text: str) -> None:
    # The parts go on when nobody reads the log any more.
    with suppress(OSError):
        if text:
            print(text, file=sys.stderr, flush=True)
