"""Several workers under one command, since one worker's Python uses one core."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess

from forebay.errors import ConfigurationError

_STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT)
_REST_SECONDS = 1
"""The pause before a restart, so that a worker which dies at once does not take a core."""


class Supervisor:
    """Runs the worker processes, and replaces one that dies, since a job may have killed it."""

    def __init__(self, work: Callable[[int], int], count: int) -> None:
        """`work` takes the worker's number, from 0, and returns its exit status."""
        self._work = work
        self._due = dict.fromkeys(range(count), 0.0)
        self._workers: dict[int, BaseProcess] = {}
        self._is_stopping = False
        self._status = 0
        self._lifeline = os.pipe()

    def run(self) -> int:
        for stop in _STOPS:
            signal.signal(stop, lambda number, _: self._stop(number))
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, lambda *_: self._stop(signal.SIGTERM))
        while self._workers or (self._due and not self._is_stopping):
            for number in [number for number, due in self._due.items() if due <= time.monotonic()]:
                self._start(number)
            sentinels = [worker.sentinel for worker in self._workers.values()]
            multiprocessing.connection.wait(sentinels, _REST_SECONDS)
            for number, worker in list(self._workers.items()):
                if worker.exitcode is not None:
                    del self._workers[number]
                    self._follow_exit(number, worker.exitcode)
        return self._status

    def _start(self, number: int) -> None:
        del self._due[number]
        # Held back until the new worker can be told, and has dropped this process's handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
        if not self._is_stopping:
            self._workers[number] = multiprocessing.get_context("fork").Process(target=self._in_child, args=[number])
            self._workers[number].start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)

    def _follow_exit(self, number: int, status: int) -> None:
        if self._is_stopping:
            # One that was only starting has no handler yet, and dies of the signal that it was sent.
            self._status = self._status or (0 if -status in _STOPS else status if status >= 0 else 128 - status)
        elif status == ConfigurationError.exit_code:
            self._status = status
            self._stop(signal.SIGTERM)
        elif status:
            cause = signal.Signals(-status).name if status < 0 else f"status {status}"
            print(f"Worker process {number} ended with {cause}, and is started again.", file=sys.stderr, flush=True)
            self._due[number] = time.monotonic() + _REST_SECONDS

    def _stop(self, signal_number: int) -> None:
        self._is_stopping = True
        for worker in self._workers.values():
            with suppress(ProcessLookupError):
                assert worker.pid
                os.kill(worker.pid, signal_number)

    def _in_child(self, number: int) -> None:
        # A terminal's Ctrl-C would reach it twice, and a second one means a cold shutdown.
        os.setsid()
        for stop in _STOPS:
            signal.signal(stop, signal.SIG_DFL)
        # Celery would end the worker at SIGHUP in order to start it anew, which it cannot do here.
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGHUP])
        os.close(self._lifeline[1])
        threading.Thread(target=self._stop_with_parent, name="forebay-lifeline", daemon=True).start()
        sys.exit(self._work(number))

    def _stop_with_parent(self) -> None:
        """Shut this worker down when the parent dies. The kernel closes the pipe's other end even after SIGKILL."""
        os.read(self._lifeline[0], 1)
        os.kill(os.getpid(), signal.SIGTERM)
