"""Taking large replies one at a time, so that urgent work finds the event loop free between them."""

import asyncio
import time

LARGE_BYTES = 128 * 2**10
READ_AT_ONCE = 4
"""From one server. The others wait in their sockets, where they take none of our memory."""
_GAP = 0.1
_GAP_FOR_URGENT = 1
"""The pause after each reply, as a share of the time for which it held the loop."""


class LargeReplies:
    """Belongs to one event loop. Parsing and storing a megabyte of vectors holds that for tens of milliseconds."""

    def __init__(self, largest: int) -> None:
        self.largest = largest
        """In bytes. A larger reply fails its request, which could otherwise take all the memory."""
        self.urgent_work = 0
        """How many urgent requests and jobs are under way."""
        self._lock = asyncio.Lock()

    async def wait_for_turn(self) -> None:
        """The turn lasts until the caller next waits for something."""
        await self._lock.acquire()
        asyncio.get_running_loop().call_soon(self._end_turn, time.monotonic())

    def _end_turn(self, started: float) -> None:
        gap = (time.monotonic() - started) * (_GAP_FOR_URGENT if self.urgent_work else _GAP)
        asyncio.get_running_loop().call_later(min(gap, 1), self._lock.release)
