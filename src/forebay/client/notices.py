"""Warnings about a state that lasts, which would flood the log if each job gave its own."""

import logging
import math
import time

logger = logging.getLogger(__name__)

_REPEAT_SECONDS = 60
_MOST_REMEMBERED = 1000


class ThrottledLog:
    def __init__(self) -> None:
        self._said_at: dict[str, float] = {}

    def warn(self, message: str) -> None:
        now = time.monotonic()
        if now - self._said_at.get(message, -math.inf) >= _REPEAT_SECONDS:
            if len(self._said_at) >= _MOST_REMEMBERED:
                self._said_at.clear()
            self._said_at[message] = now
            logger.warning("%s", message)
