"""Bounds how many bytes of request bodies the gateway holds at once, and how slowly a body may arrive."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import ExitStack

from fastapi import Request

from forebay.gateway.errors import RETRY_SECONDS, ApiError
from forebay.settings import Settings

_TENANTS_SHARE = 0.75
_SLOWEST_BYTES_A_SECOND = 4096


class BodyBudget:
    """Counts each body from before it is read until its request is answered. It belongs to the gateway's loop."""

    def __init__(self, settings: Settings, share: float = 1) -> None:
        # A gateway keeps fewer copies of a body than a worker does of a job.
        self._most = 2 * settings.held_bytes * share
        self._wait_seconds = settings.gateway.wait_seconds
        self._held: Counter[str] = Counter()
        self._is_freed = asyncio.Event()

    async def reserve(self, request: Request, tenant: str, size: int) -> None:
        """Wait for room, and leave the body unread meanwhile. It raises an ApiError after `gateway.wait_seconds`."""
        try:
            async with asyncio.timeout(self._wait_seconds):
                while not self._has_room(tenant, size):
                    self._is_freed.clear()
                    await self._is_freed.wait()
        except TimeoutError:
            message = f"The gateway had no memory for the body within gateway.wait_seconds, {self._wait_seconds:g} s"
            raise _closing(ApiError(429, "too_many_bodies", message, retry_after=RETRY_SECONDS)) from None
        self._hold(request, tenant, size)

    def reserve_now(self, request: Request, tenant: str, size: int) -> bool:
        """Reserve the room if there is any, and return whether there was."""
        if has_room := self._has_room(tenant, size):
            self._hold(request, tenant, size)
        return has_room

    def shrink(self, request: Request, tenant: str, size: int) -> None:
        """Keep only this much of what the request has reserved."""
        request.scope["cleanup"].close()
        self._hold(request, tenant, size)

    def _hold(self, request: Request, tenant: str, size: int) -> None:
        self._held[tenant] += size
        cleanup: ExitStack = request.scope["cleanup"]
        cleanup.callback(self._free, tenant, size)

    def _has_room(self, tenant: str, size: int) -> bool:
        # A body that is over the budget by itself goes alone.
        own, total = self._held[tenant], self._held.total()
        return not total or (total + size <= self._most and (not own or own + size <= _TENANTS_SHARE * self._most))

    def _free(self, tenant: str, size: int) -> None:
        self._held -= Counter({tenant: size})
        self._is_freed.set()


async def stream_body(request: Request, stall_seconds: float) -> AsyncIterator[bytes]:
    """Yield the body as it comes, and raise an ApiError if its sender stalls or only trickles."""
    clock, patience, pieces = asyncio.get_running_loop().time, stall_seconds, request.stream()
    while True:
        started = clock()
        try:
            async with asyncio.timeout(patience):
                piece = await anext(pieces, None)
        except TimeoutError:
            message = f"The body stalled for gateway.stall_seconds, {stall_seconds:g} s"
            raise _closing(ApiError(408, "request_timeout", message)) from None
        if piece is None:
            return
        patience = min(patience - (clock() - started) + len(piece) / _SLOWEST_BYTES_A_SECOND, stall_seconds)
        yield piece


def _closing(api_error: ApiError) -> ApiError:
    api_error.headers["connection"] = "close"
    return api_error
