"""Keeps private stacks running from one call of `forebay.run` to the next."""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from forebay.local.stack import PrivateStack
from forebay.settings import Settings

IDLE_SECONDS = 600
"""An idle worker ends after this long, since it would go on probing servers that may scale to zero. Redis stays."""

_lock = threading.Lock()
_idle: dict[PrivateStack, threading.Timer] = {}
_of_the_parent: list[PrivateStack] = []


@contextmanager
def kept_stack(settings: Settings) -> Iterator[PrivateStack]:
    """Lend a stack, if possible one whose worker has these settings. Calls that overlap each get their own."""
    with _lock:
        stack = max(_idle, key=lambda each: each.settings == settings) if _idle else PrivateStack()
        if timer := _idle.pop(stack, None):
            timer.cancel()
    try:
        stack.warm_up()
        yield stack
    finally:
        with _lock:
            _idle[stack] = timer = threading.Timer(IDLE_SECONDS, _rest, [stack])
            timer.daemon = True
            timer.start()


@atexit.register
def close_all() -> None:
    with _lock:
        while _idle:
            stack, timer = _idle.popitem()
            timer.cancel()
            stack.close()


def _rest(stack: PrivateStack) -> None:
    with _lock:
        if _idle.get(stack) is threading.current_thread():
            stack.stop_worker()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    # Freed, they would try to end the parent's processes, with threads that a fork does not have.
    _of_the_parent.extend(_idle)
    _idle.clear()


os.register_at_fork(after_in_child=_after_fork)
