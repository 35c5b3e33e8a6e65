"""Keeping the decoded pages that one worker holds within a number of bytes."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager

from forebay.documents.decoders import Picture

_STANDSTILL_SECONDS = 5


class PictureBudget:
    """Bounds the bytes of decoded pages. A page's size is known only once it is decoded, so a few may go over."""

    def __init__(
        self,
        most_bytes: int,
        decoded_at_once: int,
        resting: Callable[[], AbstractAsyncContextManager[None]],
        is_urgent: Callable[[], bool],
    ) -> None:
        """`resting` frees the caller's slot for a while, and `is_urgent` says whether the caller must not wait."""
        self._spare_bytes = most_bytes
        self._resting = resting
        self._is_urgent = is_urgent
        self._decoding = asyncio.Semaphore(decoded_at_once)
        self._has_room = asyncio.Event()

    async def take(self, render: Callable[[], Future[Picture]]) -> Picture:
        if self._is_urgent():
            return self._count(await asyncio.wrap_future(render()))
        while True:
            async with self._decoding:
                if self._spare_bytes > 0:
                    return self._count(await asyncio.wrap_future(render()))
            await self._until_room()

    def give_back(self, picture: Picture) -> None:
        self._spare_bytes += len(picture.url)
        if self._spare_bytes > 0:
            self._has_room.set()

    def _count(self, picture: Picture) -> Picture:
        self._spare_bytes -= len(picture.url)
        if self._spare_bytes <= 0:
            self._has_room.clear()
        return picture

    async def _until_room(self) -> None:
        try:
            async with asyncio.timeout(_STANDSTILL_SECONDS):
                await self._has_room.wait()
        except TimeoutError:
            # The jobs that hold the pictures may have rested, and need a slot to go on. Resting at once would make
            # this worker claim a whole backlog.
            async with self._resting():
                await self._has_room.wait()
