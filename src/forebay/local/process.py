"""A child process that cannot outlive this one."""

import asyncio
import json
import os
import socket
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

_GUARD = Path(__file__).with_name("guard.py")
_KEPT_LINES = 15
_LAST_WORDS_SECONDS = 1


class Child:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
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
        with suppress(ProcessLookupError):
            self._process.terminate()
        await asyncio.wait([self.ended], timeout=seconds)

    async def _follow(self, output: asyncio.StreamReader) -> int:
        reading = asyncio.create_task(self._read(output))
        try:
            status = await self._process.wait()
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


@asynccontextmanager
async def child(
    command: Sequence[str],
    *,
    ready_mark: str,
    secret_input: str = "",
    grace_seconds: float = 0,
    environment: Mapping[str, str] | None = None,
    on_line: Callable[[str], None] = lambda _: None,
    cwd: str | None = os.sep,
    locks: Sequence[int] = (),
) -> AsyncIterator[Child]:
    """Start `command`, which prints `ready_mark` when it is ready. `secret_input` stays out of the process list.

    At the end of the block it is killed outright, unless it has `grace_seconds`. By default it runs away from the
    user's folder, so that nothing there is imported or loaded. It inherits the open files `locks`, and so holds their
    locks for as long as it lives.
    """
    # The pipe is ours and not asyncio's, which would count the process as running until that is closed.
    output, (reading_end, writing_end) = asyncio.StreamReader(), os.pipe()
    with os.fdopen(writing_end, "wb") as sink:
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(output), os.fdopen(reading_end, "rb")
        )
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", "-S", str(_GUARD)),
            stdin=asyncio.subprocess.PIPE,
            stdout=sink,
            stderr=sink,
            env=environment,
            cwd=cwd,
            pass_fds=locks,
            # Ctrl-C is for this process, which then ends its children in order.
            start_new_session=True,
        )
    assert process.stdin is not None
    started = Child(process, output, ready_mark, on_line)
    try:
        order = {"command": command, "input": secret_input, "grace_seconds": grace_seconds, "locks": locks}
        process.stdin.write(json.dumps(order).encode() + b"\n")
        yield started
    finally:
        process.stdin.close()
        await asyncio.wait([started.ended])
        transport.close()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port
