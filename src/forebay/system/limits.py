"""The limits on this process: those of its container, on open files, and on code that users drive."""

import math
import os
import resource
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

_NO_LIMIT = 2**60
"""The first version of control groups writes a number above this for no limit."""

_MEMORY_IN_USE = Path("/proc/self/statm")
_is_a_guest = ContextVar("forebay_is_a_guest", default=False)


def memory_limit(root: Path = Path("/")) -> int | None:
    """Return the tightest limit on memory in bytes, or None if there is none."""
    texts = (
        _read(folder / name) for folder in _folders(root, "memory") for name in ("memory.max", "memory.limit_in_bytes")
    )
    return min((int(text) for text in texts if text.isdecimal() and int(text) < _NO_LIMIT), default=None)


def cpu_limit(root: Path = Path("/")) -> int:
    """Return how many cores this process can keep busy."""
    cores = [os.cpu_count() or 1]
    for folder in _folders(root, "cpu"):
        text = (
            _read(folder / "cpu.max") or f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        )
        quota, _, period = text.partition(" ")
        if quota.isdecimal() and period.isdecimal():
            cores.append(math.ceil(int(quota) / int(period)))
    return min(cores)


def _folders(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's group and those above it. A container may see only the topmost."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / folder for folder in (own, *own.parents))


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""


def raise_open_file_limit() -> None:
    """Allow more open files, since each request is one. The usual limit is 1,024; macOS refuses more than 10,240."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in (65_536, 10_240):
        wanted = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
        with suppress(ValueError, OSError):
            if 0 <= soft < wanted:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return


class OutOfTime(BaseException):
    """The CPU time is used up. It is no Exception, so that the code which it stops cannot swallow it."""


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
def as_a_guest() -> Iterator[None]:
    """Set no limit on memory in the block, since that would also hit the other threads of a user's program."""
    token = _is_a_guest.set(True)
    try:
        yield
    finally:
        _is_a_guest.reset(token)


@contextmanager
def memory_growth_limit(most_bytes: int) -> Iterator[None]:
    """Raise MemoryError in the block if the process would grow by more than this. Only Linux can do that."""
    if _is_a_guest.get():
        yield
        return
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
