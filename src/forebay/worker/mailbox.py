"""Passes calls from the job loop and the task threads to the main thread, where Celery runs."""

import logging
import select
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Mailbox:
    """Queues calls for the main thread, which makes them in order.

    The `call_soon` of Celery's own loop keeps no order, and stops working when a shutdown begins.
    """

    def __init__(self) -> None:
        self._calls: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._is_rung = False
        self._bell, self._button = socket.socketpair()
        self._bell.setblocking(False)

    def fileno(self) -> int:
        return self._bell.fileno()

    def put(self, function: Callable[..., object], *args: Any) -> None:
        self._calls.append((function, args))
        self._ring()

    def put_first(self, function: Callable[..., object], *args: Any) -> None:
        self._calls.appendleft((function, args))
        self._ring()

    def _ring(self) -> None:
        if not self._is_rung:
            self._is_rung = True
            self._button.send(b"!")

    def empty(self, wait_seconds: float = 0) -> None:
        if wait_seconds:
            select.select([self._bell], [], [], wait_seconds)
        with suppress(BlockingIOError):
            self._bell.recv(4096)
        self._is_rung = False
        # Only those already here: under load the hub would otherwise never get back to signals and control.
        for _ in range(len(self._calls)):
            function, args = self._calls.popleft()
            try:
                function(*args)
            except Exception:
                logger.exception("A callback of Celery's failed")
