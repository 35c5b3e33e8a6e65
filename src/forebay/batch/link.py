"""The connection to Redis that all the feeders of one process share."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from forebay.queue.connection import REDIS_ERRORS, connect_async, is_full
from forebay.queue.outages import wait_for_redis
from forebay.queue.scripts import ScriptCall
from forebay.queue.watcher import ResultWatcher
from forebay.system.aio import until_one_ends
from forebay.telemetry.logs import ThrottledLog

T = TypeVar("T")

_MOST_CALLS = 8
_MOST_ENDED_BYTES = 8 * 2**20
"""The most bytes of results that wait to be recorded. Vectors take four times that once they are parsed."""


class QueueLink:
    """Sends the feeders' calls and hears their results. `watcher.run()` has to be running on the same loop."""

    def __init__(self, redis_url: str, capacity: dict[str, int], *, logs_outages: bool = True) -> None:
        self.capacity = capacity
        self.client = connect_async(redis_url)
        self.watcher = ResultWatcher(self.client)
        self.throttled_log = ThrottledLog()
        self._log_as = redis_url if logs_outages else None
        self._calls = asyncio.Semaphore(_MOST_CALLS)
        self._ended_bytes = 0

    @property
    def has_room_for_results(self) -> bool:
        return self._ended_bytes < _MOST_ENDED_BYTES

    def count_results(self, size: int) -> None:
        """Count results that wait to be recorded, or with a negative size those that no longer do."""
        self._ended_bytes += size
        if self.has_room_for_results:
            self.watcher.has_room.set()
        else:
            self.watcher.has_room.clear()

    async def while_listening(self, *works: Coroutine[Any, Any, Any]) -> None:
        """Run the watcher beside some work until one of them ends, and then close the connections."""
        try:
            # The watcher ends only if it crashes, and a feeder would then wait for ever.
            await until_one_ends(*works, self.watcher.run())
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            await self.client.aclose()

    async def send(self, call: ScriptCall[T], noun: str = "row") -> T | None:
        """Send the call until Redis answers it, and return the reply. None means that Redis is full."""

        async def attempt() -> T | None:
            try:
                return await call.send(self.client)
            except REDIS_ERRORS as error:
                if not is_full(error):
                    raise
            self.throttled_log.warn(f"Redis is at its maxmemory, so the {noun}s go in as room comes free.")
            return None

        async with self._calls:
            return await wait_for_redis(attempt, log_as=self._log_as)
