"""Reports live requests as demand, so that a scaler starts GPUs for them although they are in no queue."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from forebay.gateway.errors import RETRY_SECONDS
from forebay.queue.connection import REDIS_ERRORS, AsyncRedis
from forebay.queue.scripts import ScriptCall

_NOTE_SECONDS = 1
_HOLD_SECONDS = 10
_LINGER_SECONDS = 120
"""Demand lasts this long after a request, since a scaler looks only now and then and would miss a short one."""


class LiveDemand:
    def __init__(self, name: str, client: AsyncRedis) -> None:
        self._name = name
        self._client = client
        self._open = 0
        self._turned_away_at: deque[float] = deque()
        self._last_at = -float("inf")
        self._has_news = asyncio.Event()

    @property
    def count(self) -> int:
        """The present demand. Any thread may read this."""
        now = time.monotonic()
        return max(self._open + len(self._turned_away_at), int(now < self._last_at + _LINGER_SECONDS))

    @contextmanager
    def request(self) -> Iterator[None]:
        self._open += 1
        self._has_news.set()
        try:
            yield
        finally:
            self._open -= 1
            self._last_at = time.monotonic()

    def turn_away(self) -> None:
        self._turned_away_at.append(time.monotonic())

    async def run(self) -> None:
        while True:
            await self._has_news.wait()
            # A caller that was turned away stands for one request until it is due to come back.
            while self._turned_away_at and self._turned_away_at[0] < time.monotonic() - RETRY_SECONDS:
                self._turned_away_at.popleft()
            if not (count := self.count):
                self._has_news.clear()
            note = {"gateway": self._name, "requests": count, "hold_ms": _HOLD_SECONDS * 1000}
            with suppress(*REDIS_ERRORS):
                await ScriptCall("note_live_demand", note, bool).send(self._client)
            await asyncio.sleep(_NOTE_SECONDS)
