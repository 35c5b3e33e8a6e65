"""Decoding in processes of its own. It holds up no event loop, and a file that crashes a decoder fails alone."""

import json
import signal
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Self

from forebay.container import cpu_limit, memory_limit
from forebay.documents.orders import Unreadable
from forebay.extras import require_extra

PAGE_SECONDS = 120
_MOST_BY_DEFAULT = 8
_LEAST_MEMORY, _MOST_MEMORY = 512 * 2**20, 4 * 2**30
"""Of one decoder's address space."""
_UNLIMITED = 2**60


class Picture(NamedTuple):
    url: str
    pages: int
    """In the whole document."""
    is_unchanged: bool


def require_decoders() -> None:
    require_extra("documents", ("PIL", "pypdfium2"), "Reading documents needs Pillow and pypdfium2.")


class Decoders:
    """A process starts when there is work for it."""

    def __init__(self, count: int | None = None, memory_bytes: int | None = None) -> None:
        """The decoders share half of `memory_bytes`, which is by default the container's limit."""
        require_decoders()
        shared = (memory_bytes or memory_limit() or _UNLIMITED) // 2
        self.count = count or max(min(cpu_limit(), _MOST_BY_DEFAULT, shared // _LEAST_MEMORY), 1)
        self._memory_each = min(max(shared // self.count, _LEAST_MEMORY), _MOST_MEMORY)
        self._threads = ThreadPoolExecutor(self.count, "forebay-decoder")
        self._idle: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        while not self._idle.empty():
            _end(self._idle.get())

    def render(self, file: Path | bytes, page: int, max_pixels: int) -> Future[Picture]:
        """It fails with Unreadable."""
        return self._threads.submit(self._render, file, page, max_pixels)

    def apply_schema(self, step: str, schema: dict[str, Any], *arguments: Any) -> Future[dict[str, Any]]:
        """Run a step of `schema_work`. It fails with Unreadable."""
        request = {"step": step, "schema": schema, "arguments": arguments}
        return self._threads.submit(lambda: self._ask(request, b"", "the schema")[0])

    def _render(self, file: Path | bytes, page: int, max_pixels: int) -> Picture:
        path, content = (str(file.absolute()), b"") if isinstance(file, Path) else (None, file)
        reply, url = self._ask({"path": path, "page": page, "max_pixels": max_pixels}, content, f"page {page + 1}")
        return Picture(url.decode(), reply["pages"], reply["is_unchanged"])

    def _ask(self, request: dict[str, Any], content: bytes, what: str) -> tuple[dict[str, Any], bytes]:
        request = request | {"size": len(content), "seconds": PAGE_SECONDS}
        # The first death may be none of this file's doing: a signal, or the system short of memory.
        for is_last_try in (False, True):
            process = _start(self._memory_each) if is_last_try else self._process()
            assert process.stdin is not None
            assert process.stdout is not None
            try:
                process.stdin.writelines([json.dumps(request).encode(), b"\n", content])
                process.stdin.flush()
                reply = json.loads(process.stdout.readline())
                url = process.stdout.read(reply["size"])
            except (OSError, ValueError):
                reply, url = {"size": None}, b""
            if len(url) == reply["size"]:
                self._idle.put(process)
                if "error" in reply:
                    raise Unreadable(*reply["error"])
                return reply, url
            if (status := _end(process)) == -signal.SIGALRM:
                raise Unreadable("too_large", f"{what} takes more than {PAGE_SECONDS} s to decode")
        raise Unreadable("corrupt", f"{what} crashed its decoder twice, with status {status}")

    def _process(self) -> subprocess.Popen[bytes]:
        try:
            return self._idle.get_nowait()
        except Empty:
            return _start(self._memory_each)


def _start(memory_bytes: int) -> subprocess.Popen[bytes]:
    # -P keeps the working folder off the import path. In its own session, Ctrl-C does not reach it before its worker.
    command = [sys.executable, "-P", "-m", "forebay.documents.decoder_main", str(memory_bytes)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True)


def _end(process: subprocess.Popen[bytes]) -> int:
    with suppress(OSError), process:
        pass
    return process.wait()
