"""Running Celery's synchronous tracer around an `async def` task, on the event loop.

The tracer runs in a greenlet. When it reaches the task, the task's coroutine is stepped inside that same
greenlet, where Celery keeps `self.request`, and each future that it waits on is handed to the asyncio task
that drives the greenlet.
"""

import asyncio
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

T = TypeVar("T")


class _Tracer(greenlet):
    is_stepping = False


@types.coroutine
def in_greenlet(
    function: Callable[[], T], replace_cancellation: Callable[[], BaseException | None] = lambda: None
) -> Generator[Any, Any, T]:
    """Await a function that may call `finish`. A cancellation is raised in it, unless it is given a replacement."""
    tracer = _Tracer(function)
    tracer.gr_context = getcurrent().gr_context
    handed = tracer.switch()
    while not tracer.dead:
        error: BaseException
        try:
            sent = yield handed
        except asyncio.CancelledError as cancelled:
            error = replace_cancellation() or cancelled
        except BaseException as raised:
            error = raised
        else:
            handed = tracer.switch(sent)
            continue
        handed = tracer.throw(error)
    result: T = handed
    return result


def can_finish() -> bool:
    """Return whether the caller is synchronous code under `in_greenlet`, and not a coroutine that could await."""
    current = getcurrent()
    return isinstance(current, _Tracer) and not current.is_stepping


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Take a coroutine to its end from synchronous code, letting the loop run other jobs while it waits."""
    tracer = getcurrent()
    assert isinstance(tracer, _Tracer)
    assert tracer.parent is not None
    tracer.is_stepping = True
    step: Callable[[Any], Any] = coroutine.send
    value = None
    try:
        while True:
            try:
                waited_on = step(value)
            except StopIteration as stop:
                result: T = stop.value
                return result
            try:
                step, value = coroutine.send, tracer.parent.switch(waited_on)
            except BaseException as error:
                step, value = coroutine.throw, error
    finally:
        tracer.is_stepping = False
