"""One check that many callers share."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class SingleFlight(Generic[T]):
    """Runs one check at a time. Each caller gets the result of a run that started after it asked."""

    def __init__(self, check: Callable[[], Awaitable[T]]) -> None:
        self._check = check
        self._running: asyncio.Task[T] | None = None
        self._next: asyncio.Task[T] | None = None

    async def result(self) -> T:
        if self._next is None:
            self._next = asyncio.create_task(self._run_after(self._running))
        # Shielded, so that one caller's cancellation does not take the result from the others.
        return await asyncio.shield(self._next)

    def cancel(self) -> None:
        for task in (self._running, self._next):
            if task:
                task.cancel()

    async def _run_after(self, previous: asyncio.Task[T] | None) -> T:
        if previous:
            await asyncio.wait([previous])
        self._running, self._next = self._next, None
        return await self._check()
