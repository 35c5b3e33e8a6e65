"""Bounds on the time and memory of code that a user's template or schema drives."""

import resource
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_MEMORY_IN_USE = Path("/proc/self/statm")


class OutOfTime(BaseException):
    """It is no Exception, so that the code which it stops cannot swallow it."""


def _stop(*_: object) -> None:
    raise OutOfTime


@contextmanager
def cpu_time_limit(seconds: float) -> Iterator[None]:
    """Raise OutOfTime in the block, also from inside a regular expression. Only a main thread can be stopped so."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGVTALRM, _stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, earlier)


@contextmanager
def memory_growth_limit(most_bytes: int) -> Iterator[None]:
    """Raise MemoryError in the block if the process would grow by more than this. Only Linux can do that."""
    try:
        in_use = int(_MEMORY_IN_USE.read_bytes().split()[0]) * resource.getpagesize()
    except FileNotFoundError:
        yield
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    most = in_use + most_bytes
    resource.setrlimit(resource.RLIMIT_AS, (most if soft == resource.RLIM_INFINITY else min(most, soft), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
