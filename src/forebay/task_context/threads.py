"""Reaching a plain `def` task, which runs in a thread that cannot be cancelled."""

import ctypes
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, ClassVar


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
        """Also those that are made later."""
        self._is_cancelled = True
        self._cancel_open_calls()

    def raise_in_body(self, kind: type[BaseException]) -> None:
        """Python raises it at the thread's next bytecode, so a call that is blocked in C has to return first."""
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
    """Hold a time limit back until the block ends, since locks and connection pools do not survive one anywhere."""
    run = ThreadRun.current.get()
    return run._shield() if run and run._body_thread == threading.get_ident() else nullcontext()
