"""Waiting out an outage of Redis. Everything that repeats a call until Redis answers does it through this file."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from forebay.queue.connection import RECONNECT_SECONDS, REDIS_ERRORS, translate
from forebay.settings.redis_url import public_url

logger = logging.getLogger(__name__)

T = TypeVar("T")


async def wait_for_redis(attempt: Callable[[], Awaitable[T]], *, log_as: str | None = None) -> T:
    """Repeat `attempt` until Redis answers it, and return its result. To give up, `attempt` raises another error.

    With a URL in `log_as`, the start and the end of an outage are logged. One caller in each process does that.
    """
    has_logged = False
    while True:
        try:
            result = await attempt()
        except* REDIS_ERRORS as errors:
            if log_as and not has_logged:
                logger.warning("%s Trying again until it answers.", translate(log_as, errors.exceptions[0]))
                has_logged = True
            await asyncio.sleep(RECONNECT_SECONDS)
        else:
            if log_as and has_logged:
                logger.warning("Redis at %s answers again", public_url(log_as))
            return result


def wait_for_redis_blocking(attempt: Callable[[], T], *, retry_on: tuple[type[Exception], ...] = REDIS_ERRORS) -> T:
    """Do what `wait_for_redis` does, for a thread that may block."""
    while True:
        try:
            return attempt()
        except retry_on:
            time.sleep(RECONNECT_SECONDS)
