"""A child process that cannot outlive this one."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

_GUARD = Path(__file__).with_name("guard.py")
_KEPT_LINES = 15
_LAST_WORDS_SECONDS = 1


class Child:
    def __init__(
        self,
        process: "subprocess.Popen[bytes]",
        output: asyncio.StreamReader,
        ready_mark: str,
        on_line: Callable[[str], None],
    ) -> None:
        self._process = process
        self._ready_mark = ready_mark
        self._on_line = on_line
        self._is_ready = asyncio.Event()
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self.ended = asyncio.create_task(self._follow(output))
        """This task's result is the exit status."""

    @property
    def last_words(self) -> str:
        return "\n".join(self._lines)

    async def until_ready(self) -> bool:
        """Wait until the process is ready, and return False if it ends first."""
        await self._is_ready.wait()
        return not self.ended.done()

    async def stop(self, seconds: float) -> None:
        """Send it SIGTERM, and wait up to `seconds` for its end."""
        self._process.terminate()
        await asyncio.wait([self.ended], timeout=seconds)

    async def _follow(self, output: asyncio.StreamReader) -> int:
        reading = asyncio.create_task(self._read(output))
        exited: Future[int] = Future()
        exited.set_running_or_notify_cancel()
        # Python waits for an executor's threads before it exits, and the process may last until then.
        threading.Thread(
            target=lambda: exited.set_result(self._process.wait()), name="forebay-child", daemon=True
        ).start()
        try:
            status = await asyncio.wrap_future(exited)
            # A daemon that it has started may keep the pipe open for good.
            await asyncio.wait([reading], timeout=_LAST_WORDS_SECONDS)
        finally:
            reading.cancel()
        self._is_ready.set()
        return status

    async def _read(self, output: asyncio.StreamReader) -> None:
        unfinished = b""
        while chunk := await output.read(2**16):
            *lines, unfinished = (unfinished + chunk).split(b"\n")
            for line in (line.decode(errors="replace") for line in lines):
                if self._ready_mark in line:
                    self._is_ready.set()
                else:
                    self._lines.append(line)
                    self._on_line(line)


class Launch:
    """A program that has been started and waits for its input. It needs no event loop, so it can start early.

    By default it runs away from the user's folder, so that nothing there is imported or loaded. It inherits the open
    files `locks`, and so holds their locks for as long as it lives.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        environment: Mapping[str, str] | None = None,
        cwd: str | None = os.sep,
        locks: Sequence[int] = (),
    ) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", str(_GUARD)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            cwd=cwd,
            pass_fds=locks,
            # Ctrl-C is for this process, which then ends its children in order.
            start_new_session=True,
        )
        self._tell({"command": command, "locks": locks})

    def close(self) -> None:
        with self._process:
            # Leaving the block closes its pipes and waits. That may not end it, since a fork has the pipes open too.
            if self._process.stdin and not self._process.stdin.closed:
                self._tell({})

    @asynccontextmanager
    async def followed(
        self,
        *,
        ready_mark: str,
        secret_input: str = "",
        grace_seconds: float = 0,
        on_line: Callable[[str], None] = lambda _: None,
    ) -> AsyncIterator[Child]:
        """Give the program `secret_input`, which stays out of the process list. It prints `ready_mark` once ready.

        At the end of the block it is killed outright, unless it has `grace_seconds`.
        """
        process, output = self._process, asyncio.StreamReader()
        assert process.stdin is not None
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(output), process.stdout
        )
        started = Child(process, output, ready_mark, on_line)
        try:
            self._tell({"input": secret_input, "grace_seconds": grace_seconds})
            yield started
        finally:
            self._tell({})
            process.stdin.close()
            await asyncio.wait([started.ended])
            transport.close()

    def _tell(self, fields: Mapping[str, object]) -> None:
        """Send the guard a line. An empty one ends the program."""
        assert self._process.stdin is not None
        unwritten = json.dumps(fields).encode() + b"\n"
        # If the guard has ended, its output says why.
        with suppress(BrokenPipeError):
            while unwritten:
                unwritten = unwritten[self._process.stdin.write(unwritten) :]


def child(
    command: Sequence[str],
    *,
    environment: Mapping[str, str] | None = None,
    cwd: str | None = os.sep,
    locks: Sequence[int] = (),
    **terms: Any,
) -> AbstractAsyncContextManager[Child]:
    """Launch a program and follow it. `terms` are those of `Launch.followed`."""
    return Launch(command, environment=environment, cwd=cwd, locks=locks).followed(**terms)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port
