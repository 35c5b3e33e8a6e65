"""The threads that run plain `def` tasks, and how a time limit or a revoke reaches a task in one."""

import asyncio
import concurrent.futures
import ctypes
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, ClassVar, TypeVar

T = TypeVar("T")


class TaskThreads(concurrent.futures.Executor):
    """A pool of daemon threads. Unlike in a ThreadPoolExecutor, one that is stuck does not hold up the exit."""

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
        """Run a function in a thread with a copy of the caller's context, and return a future for the caller's loop."""
        return asyncio.wrap_future(self.submit(copy_context().run, function))

    @classmethod
    @contextmanager
    def not_counting_this_thread(cls) -> Iterator[None]:
        """Let the pool have one more thread during the block, in which this one waits for a job that may need it."""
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


class ThreadRun:
    """One run of one job. Its calls to the model can be cancelled, and a time limit can be raised in its body."""

    current: ClassVar[ContextVar["ThreadRun | None"]] = ContextVar("forebay_thread_run", default=None)

    def __init__(self) -> None:
        self._calls: set[Future[Any]] = set()
        self._is_cancelled = False
        self._lock = threading.Lock()
        self._body_thread: int | None = None
        self._shields = 0
        self._due: type[BaseException] | None = None

    def add_call(self, future: Future[Any]) -> None:
        self._calls.add(future)
        future.add_done_callback(self._calls.discard)
        if self._is_cancelled or self._due:
            future.cancel()

    def cancel_calls(self) -> None:
        """Cancel the run's open calls, and any that it makes later."""
        self._is_cancelled = True
        self._cancel_open_calls()

    def raise_in_body(self, kind: type[BaseException]) -> None:
        """Raise an exception in the task's thread. It arrives at the next bytecode, so a call into C returns first."""
        with self._lock:
            if self._body_thread is None:
                return
            if self._shields:
                self._due = kind
            else:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._body_thread), ctypes.py_object(kind))
        self._cancel_open_calls()

    @contextmanager
    def body(self) -> Iterator[None]:
        with self._lock:
            self._body_thread = threading.get_ident()
        try:
            yield
        finally:
            with self._lock:
                self._body_thread = None

    @contextmanager
    def _shield(self) -> Iterator[None]:
        with self._lock:
            self._shields += 1
        try:
            yield
        finally:
            with self._lock:
                self._shields -= 1
                due, self._due = (None, self._due) if self._shields else (self._due, None)
            if due:
                raise due from None

    def _cancel_open_calls(self) -> None:
        for future in tuple(self._calls):
            future.cancel()


def shielded() -> AbstractContextManager[None]:
    """Hold a time limit back until the block ends, since one raised inside a lock or a connection pool breaks it."""
    run = ThreadRun.current.get()
    return run._shield() if run and run._body_thread == threading.get_ident() else nullcontext()
