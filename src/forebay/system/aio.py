"""Helpers for asyncio: an event loop on a thread of its own, and two ways to wait."""

import asyncio
import concurrent.futures
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from contextvars import Context
from typing import Any, TypeVar

T = TypeVar("T")


class LoopThread:
    """An event loop on a daemon thread."""

    def __init__(self, name: str) -> None:
        # Imported here, since a producer that only sends jobs never starts a loop.
        import uvloop

        self.loop = uvloop.new_event_loop()
        self._is_stopping = False
        self._kept: list[concurrent.futures.Future[None]] = []
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()
        self.thread_id = self._thread.ident or 0

    def call(self, function: Callable[..., object], *args: Any) -> None:
        """Schedule a call from any thread. It gets a new context, so that one job's does not leak into another."""
        self.loop.call_soon_threadsafe(function, *args, context=Context())

    def submit(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        """Start a coroutine from any thread, in a copy of the caller's context."""
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    @contextmanager
    def entered(self, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
        """Be inside an asynchronous context on this loop, for the length of a block in another thread."""
        value: concurrent.futures.Future[T] = concurrent.futures.Future()
        is_over: concurrent.futures.Future[None] = concurrent.futures.Future()

        async def stay_inside() -> None:
            async with manager as inside:
                value.set_result(inside)
                await asyncio.Future()

        staying = self.submit(until_one_ends(stay_inside(), _until_done(is_over)))
        try:
            either: list[concurrent.futures.Future[Any]] = [value, staying]
            concurrent.futures.wait(either, return_when=concurrent.futures.FIRST_COMPLETED)
            if not value.done():
                staying.result()
            yield value.result()
        finally:
            is_over.set_result(None)
            # A fork has no such thread, and nor has an interpreter that is shutting down.
            if self._thread.is_alive() and not sys.is_finalizing():
                concurrent.futures.wait([staying])

    def keep_running(self, work: Coroutine[Any, Any, None]) -> None:
        """Start work that never ends. The thread holds it, or it would be freed at exit with a warning from asyncio."""
        self._kept.append(Context().run(self.submit, work))

    def stop(self) -> None:
        self._is_stopping = True
        self.call(self.loop.stop)

    def _run(self) -> None:
        asyncio.set_event_loop(self.loop)
        while not self._is_stopping:
            # asyncio lets these two out of any task, and one task's sys.exit() must not end all the others.
            with suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()

    def close(self) -> None:
        """Stop and free the loop. Call it from another thread."""
        self.stop()
        self._thread.join()
        self.loop.close()


async def _until_done(future: concurrent.futures.Future[None]) -> None:
    await asyncio.shield(asyncio.wrap_future(future))


async def wait_at_most(seconds: float, waiting: Awaitable[object]) -> bool:
    """Await something, cancel it after `seconds`, and return whether it ended in time."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await waiting
        return True
    return False


async def until_one_ends(*works: Coroutine[Any, Any, Any]) -> None:
    """Run coroutines side by side until one ends, cancel the others, and raise the first error among them all."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in tasks:
        if not task.cancelled():
            task.result()
