"""Work that could crash or never end, done in child processes that hold up no event loop.

A request is a line of JSON and then `size` bytes, and so is a reply. A child answers one request after another, and
ends with its standard input. Its one argument is the most memory that it may take.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar
from weakref import WeakSet

T = TypeVar("T")
Message = tuple[dict[str, Any], bytes]


class ChildDied(Exception):
    """The request took too long, or killed two processes."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status
        self.is_out_of_time = status == -signal.SIGALRM


class ProcessPool:
    """Runs up to `count` processes of a module that calls `serve`. Each starts when there is work for it."""

    def __init__(self, module: str, count: int, memory_bytes: int) -> None:
        # -P keeps the working folder off the import path.
        self._command = [sys.executable, "-P", "-m", module, str(memory_bytes)]
        self._threads = ThreadPoolExecutor(count, "forebay-process")
        self._idle: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()
        self._started: WeakSet[subprocess.Popen[bytes]] = WeakSet()
        self._is_killed = False

    def submit(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        """Run a function that calls `ask`, once a process is free."""
        return self._threads.submit(work, *arguments)

    def ask(self, request: dict[str, Any], content: bytes, seconds: float) -> Message:
        """Return a child's reply. Raises ChildDied."""
        line = json.dumps(request | {"size": len(content), "seconds": seconds}).encode()
        # The first death may be none of this request's doing: a signal, or the system short of memory.
        for is_last_try in (False, True):
            process = self._start() if is_last_try else self._take()
            assert process.stdin is not None
            assert process.stdout is not None
            with suppress(OSError, ValueError):
                process.stdin.writelines([line, b"\n", content])
                process.stdin.flush()
                reply = json.loads(process.stdout.readline())
                if len(rest := process.stdout.read(reply["size"])) == reply["size"]:
                    self._idle.put(process)
                    return reply, rest
            if (death := ChildDied(_end(process))).is_out_of_time or self._is_killed:
                break
        raise death

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        while not self._idle.empty():
            _end(self._idle.get())

    def kill(self) -> None:
        """End every process now, also one that is at work."""
        self._is_killed = True
        for process in list(self._started):
            process.kill()
        self.close()

    def _take(self) -> subprocess.Popen[bytes]:
        try:
            return self._idle.get_nowait()
        except Empty:
            return self._start()

    def _start(self) -> subprocess.Popen[bytes]:
        # In its own session, Ctrl-C does not reach it before its parent.
        pipe = subprocess.PIPE
        # Each thread of a library would reserve address space of its own, and that is what the limit counts.
        environment = os.environ | {"MALLOC_ARENA_MAX": "1", "VIPS_CONCURRENCY": "1"}
        process = subprocess.Popen(
            self._command, env=environment, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
        )
        self._started.add(process)
        return process


def serve(answer: Callable[[dict[str, Any], bytes], Message]) -> None:
    """Answer a pool's requests until standard input ends. A child process calls this."""
    # What a library prints must not be taken for a reply.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    warnings.simplefilter("ignore")
    for limit, most in ((resource.RLIMIT_AS, int(sys.argv[1])), (resource.RLIMIT_CORE, 0)):
        hard = resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))
    while line := sys.stdin.buffer.readline():
        request = json.loads(line)
        content = sys.stdin.buffer.read(request["size"])
        # It ends the process, which nothing else would do in the middle of a library's C code.
        signal.setitimer(signal.ITIMER_REAL, request["seconds"])
        reply, rest = answer(request, content)
        signal.setitimer(signal.ITIMER_REAL, 0)
        replies.write(json.dumps(reply | {"size": len(rest)}).encode() + b"\n" + rest)
        replies.flush()


def _end(process: subprocess.Popen[bytes]) -> int:
    with suppress(OSError), process:
        pass
    return process.wait()
