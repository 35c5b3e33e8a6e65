"""Canaries that ask one server about one route and model. Callers that ask at the same time share a canary."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

from forebay.client.canary import Canary, Target
from forebay.client.shared_check import SingleFlight
from forebay.errors import InternalError

_MOST_TARGETS = 64


class TargetChecks:
    def __init__(self, canary: Canary, permit: Callable[[], AbstractAsyncContextManager[object]]) -> None:
        self._canary = canary
        self._permit = permit
        self._refusals: dict[Target, SingleFlight[bool]] = {}
        self._running: dict[str, asyncio.Task[bool]] = {}

    async def is_refused(self, target: Target) -> bool:
        """Return whether the server fails even the smallest request. The canary takes a permit of its own."""
        if target not in self._refusals:
            if len(self._refusals) >= _MOST_TARGETS:
                del self._refusals[next(iter(self._refusals))]
            self._refusals[target] = SingleFlight(partial(self._try, target))
        return await self._refusals[target].result()

    async def ignores_constraints(self, target: Target) -> bool:
        """Return whether the server ignores `structured_outputs`. The caller holds a permit for it."""
        return await self._shared("constraints", partial(self._try_constraint, target))

    async def refuses_salts(self, target: Target) -> bool:
        """Return whether the server refuses a `cache_salt`. The caller holds a permit for it."""
        return await self._shared("salts", partial(self._canary.refuses_salts, target))

    async def _shared(self, name: str, check: Callable[[], Coroutine[Any, Any, bool]]) -> bool:
        if name not in self._running or self._running[name].done():
            self._running[name] = asyncio.create_task(check())
            # All its callers may have left by the time that it fails, and asyncio would log that.
            self._running[name].add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._running[name])

    def cancel(self) -> None:
        for task in self._running.values():
            task.cancel()
        for check in self._refusals.values():
            check.cancel()

    async def _try(self, target: Target) -> bool:
        async with self._permit():
            return await self._canary.is_refused(target)

    async def _try_constraint(self, target: Target) -> bool:
        try:
            return await self._canary.ignores_constraints(target)
        except InternalError:
            # A server that stumbles over the field, and answers without it, has read it.
            if await self._canary.is_refused(target):
                raise
            return False
