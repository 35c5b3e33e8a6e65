"""Running a batch's event loop for a thread that may have one of its own, as a notebook's does."""

import asyncio
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from forebay.runs.interrupts import PATIENCE_SECONDS

T = TypeVar("T")

_SIGNAL_SECONDS = 0.1
"""A signal that another thread has received is handled only when this one wakes."""


class CallingThread:
    """Runs the loop on a new thread, and its blocking work on the caller's, of which only one is at work at a time.

    So a user's validators run where they would expect, and a template is held to its time limit.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._interrupted_at: float | None = None
        self._is_abandoned: Future[None] = Future()

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        """Run the work. An interrupt cancels it, and is raised once it has ended."""
        loop = asyncio.new_event_loop()
        task = loop.create_task(work)
        thread = threading.Thread(target=self._spin, args=[loop, task], name="forebay-run", daemon=True)

        def cancel() -> None:
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(task.cancel)

        with self._cancelling_at_an_interrupt(cancel):
            thread.start()
            try:
                while self._serve():
                    pass
            except BaseException:
                # Such as a handler of the program's that exits. The loop must not go on holding the batch open.
                self._is_abandoned.set_result(None)
                cancel()
                raise
            thread.join()
        if not task.cancelled():
            task.result()
        if self._interrupted_at is not None:
            raise KeyboardInterrupt

    def call(self, work: Callable[[], T]) -> T:
        """Do blocking work for the loop, which stands still meanwhile."""
        result: Future[T] = Future()
        self._calls.put((work, result))
        either: list[Future[Any]] = [result, self._is_abandoned]
        wait(either, return_when=FIRST_COMPLETED)
        if not result.done():
            raise asyncio.CancelledError
        return result.result()

    def _spin(self, loop: asyncio.AbstractEventLoop, task: asyncio.Task[None]) -> None:
        try:
            with asyncio.Runner(debug=False, loop_factory=lambda: loop) as runner:
                runner.run(asyncio.wait([task]))
        finally:
            self._calls.put(None)

    def _serve(self) -> bool:
        with suppress(Empty):
            if (call := self._calls.get(timeout=_SIGNAL_SECONDS)) is None:
                return False
            work, result = call
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)
        return True

    @contextmanager
    def _cancelling_at_an_interrupt(self, cancel: Callable[[], object]) -> Iterator[None]:
        earlier = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(earlier):
            yield
            return
        signal.signal(signal.SIGINT, partial(self._handle, cancel))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, earlier)

    def _handle(self, cancel: Callable[[], object], *_: object) -> None:
        if self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
            cancel()
        elif time.monotonic() - self._interrupted_at >= PATIENCE_SECONDS:
            raise KeyboardInterrupt
