"""Canaries that ask one server about one route and model. Callers that ask at the same time share a canary."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial

from forebay.client.canary import Canary, Target
from forebay.client.shared_check import SharedCheck
from forebay.errors import InternalError

_MOST_TARGETS = 64


class TargetChecks:
    def __init__(self, canary: Canary, permit: Callable[[], AbstractAsyncContextManager[object]]) -> None:
        self._canary = canary
        self._permit = permit
        self._refusals: dict[Target, SharedCheck[bool]] = {}
        self._constraints: asyncio.Task[bool] | None = None

    async def is_refused(self, target: Target) -> bool:
        """Return whether the server fails even the smallest request. The canary takes a permit of its own."""
        if target not in self._refusals:
            if len(self._refusals) >= _MOST_TARGETS:
                del self._refusals[next(iter(self._refusals))]
            self._refusals[target] = SharedCheck(partial(self._try, target))
        return await self._refusals[target].result()

    async def ignores_constraints(self, target: Target) -> bool:
        """Return whether the server ignores `structured_outputs`. The caller holds a permit for it."""
        if self._constraints is None or self._constraints.done():
            self._constraints = asyncio.create_task(self._try_constraint(target))
            # All its callers may have left by the time that it fails, and asyncio would log that.
            self._constraints.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._constraints)

    def cancel(self) -> None:
        if self._constraints:
            self._constraints.cancel()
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
