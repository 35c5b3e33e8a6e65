"""Keeping the decoded pages that one worker holds within a number of bytes."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future

from forebay.documents.decoders import Picture


class PictureBudget:
    """Belongs to the job loop. A page's size is known only once it is decoded, so a few may pass the bound."""

    def __init__(self, most_bytes: int, decoded_at_once: int) -> None:
        self._spare_bytes = most_bytes
        self._decoding = asyncio.Semaphore(decoded_at_once)
        self._has_room = asyncio.Event()

    async def take(self, render: Callable[[], Future[Picture]]) -> Picture:
        async with self._decoding:
            while self._spare_bytes <= 0:
                self._has_room.clear()
                await self._has_room.wait()
            picture = await asyncio.wrap_future(render())
        self._spare_bytes -= len(picture.url)
        return picture

    def give_back(self, picture: Picture) -> None:
        self._spare_bytes += len(picture.url)
        self._has_room.set()
