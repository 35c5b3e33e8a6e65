"""What an idle worker blocks on: the wake channel, and the lists that plain Celery producers push to."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from forebay.queue import consumer
from forebay.queue.connection import RECONNECT_SECONDS, REDIS_ERRORS, SOCKET_TIMEOUT_SECONDS, AsyncRedis
from forebay.worker.inbox import BLOCK_SECONDS


async def listen_for_wakes(client: AsyncRedis, worker: str, wake: Callable[[], None]) -> None:
    while True:
        with suppress(*REDIS_ERRORS):
            async with client.pubsub() as pubsub:
                async with asyncio.timeout(SOCKET_TIMEOUT_SECONDS):
                    await pubsub.subscribe(consumer.WAKE_CHANNEL)
                await _hear_wakes(pubsub, worker, wake)
        await asyncio.sleep(RECONNECT_SECONDS)


async def _hear_wakes(pubsub: Any, worker: str, wake: Callable[[], None]) -> None:
    """Returns if the connection has died without a word, as that to a master which was cut off does."""
    is_pinged = False
    while (heard := await pubsub.get_message(timeout=BLOCK_SECONDS)) or not is_pinged:
        is_pinged = heard is None
        if heard is None:
            await pubsub.ping()
        # The confirmation wakes it too, for whatever was missed while there was no subscription.
        elif heard["type"] == "subscribe" or (
            heard["type"] == "message" and consumer.is_wake_for(worker, heard["data"])
        ):
            wake()
