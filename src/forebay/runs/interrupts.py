"""Stopping a command at Ctrl-C, however often that is pressed."""

import asyncio
import atexit
import os
import signal
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

INTERRUPTED = 130
PATIENCE_SECONDS = 5
"""A later Ctrl-C ends the process at once. An earlier one is ignored, since the clean stop is nearly done."""


class Interrupts:
    """Turns the first SIGINT or SIGTERM into one KeyboardInterrupt. A second one would break into the cleaning up."""

    def __init__(self) -> None:
        self._first_at: float | None = None
        self._cancel: Callable[[], object] | None = None
        # A shell script starts its background commands with SIGINT ignored, and a signal has to work there too.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        """Run the work on a new event loop. An interrupt cancels it, and is raised once it has ended."""
        with asyncio.Runner() as runner:
            loop = runner.get_loop()
            task = loop.create_task(work)
            self._cancel = lambda: loop.is_closed() or loop.call_soon_threadsafe(task.cancel)
            loop.run_until_complete(asyncio.wait([task]))
        self._cancel = None
        if not task.cancelled():
            task.result()
        if self._first_at is not None:
            raise KeyboardInterrupt

    def call(self, work: Callable[[], T]) -> T:
        """Do blocking work for the loop, which runs on this same thread."""
        return work()

    def _handle(self, *_: object) -> None:
        if self._first_at is None:
            self._first_at = time.monotonic()
            # Python drops this handler as it shuts down, and the exit status would then be the signal's.
            atexit.register(signal.signal, signal.SIGINT, signal.SIG_IGN)
            if self._cancel is None:
                raise KeyboardInterrupt
            self._cancel()
        elif time.monotonic() - self._first_at >= PATIENCE_SECONDS:
            os._exit(INTERRUPTED)
