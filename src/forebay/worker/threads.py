"""The threads around the job loop, and the ways across."""

import asyncio
import concurrent.futures
import logging
import math
import select
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Mailbox:
    """Calls that other threads leave for the main thread, which makes them in order.

    The hub's own `call_soon` keeps no order, and stops working when a shutdown begins.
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


class TaskThreads(concurrent.futures.Executor):
    """Daemon threads, since one that is stuck must not hold up the exit as a ThreadPoolExecutor's would."""

    _local = threading.local()

    def __init__(self, most: float = math.inf) -> None:
        self._work: deque[tuple[Callable[[], Any], concurrent.futures.Future[Any]]] = deque()
        self._has_work = threading.Condition()
        self._room = most
        self._idle = 0

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[T]:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        with self._has_work:
            self._work.append((partial(function, *args, **kwargs), future))
            self._has_work.notify()
            self._grow()
        return future

    def run(self, function: Callable[[], T]) -> asyncio.Future[T]:
        """From a loop, in a copy of the caller's context."""
        return asyncio.wrap_future(self.submit(copy_context().run, function))

    @classmethod
    @contextmanager
    def not_counting_this_thread(cls) -> Iterator[None]:
        """While it waits for a job that may need a thread of the same pool."""
        pool: TaskThreads = getattr(cls._local, "pool", None) or cls()
        pool._add_room(1)
        try:
            yield
        finally:
            pool._add_room(-1)

    def _add_room(self, threads: int) -> None:
        with self._has_work:
            self._room += threads
            self._grow()

    def _grow(self) -> None:
        if len(self._work) > self._idle and self._room > 0:
            self._room -= 1
            self._idle += 1
            threading.Thread(target=self._serve, name="forebay-task", daemon=True).start()

    def _serve(self) -> None:
        self._local.pool = self
        while True:
            self._run_one(*self._take())
            with self._has_work:
                self._idle += 1

    def _take(self) -> tuple[Callable[[], Any], concurrent.futures.Future[Any]]:
        with self._has_work:
            self._has_work.wait_for(lambda: self._work)
            self._idle -= 1
            return self._work.popleft()

    @staticmethod
    def _run_one(function: Callable[[], Any], future: concurrent.futures.Future[Any]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
