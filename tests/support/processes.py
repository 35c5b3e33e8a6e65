"""Real processes, and waiting on what they say."""

import asyncio
import atexit
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from forebay.local.redis import find_redis
from forebay.queue.connection import connect
from tests.support.forking import Forked
from tests.support.ports import free_port

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
FOREBAY = [str(Path(sys.executable).with_name("forebay"))]
CELERY = [sys.executable, "-m", "celery"]
WITH_PROGRAMS = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
"""For a shell that is to find `forebay` and this `python`."""


def variables(**settings):
    """Settings as the environment holds them."""
    return {f"FOREBAY_{name.upper()}": str(value) for name, value in settings.items()}


def eventually(condition, timeout=30, every=0.01):
    """For the few states that nothing announces, such as a process's being gone."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(every)
    return value


class Process:
    """Its standard output and error are read together, as they come."""

    may_fork = sys.platform == "linux"

    def __init__(self, command, *, cwd=ROOT, env=None, fork=True):
        """Pass `fork=False` where a test looks at what a command imports, or at its memory."""
        command, env = list(map(str, command)), env or {}
        module = _forkable_module(command, env) if fork and self.may_fork else None
        if module:
            arguments = command[len(FOREBAY if module == "forebay" else CELERY) :]
            output, sink = os.pipe()
            with Path(os.devnull).open() as nothing, os.fdopen(sink, "wb"):
                streams = {"stdin": nothing.fileno(), "stdout": sink}
                self.popen = Forked(_fork_server(), module, arguments, cwd=cwd, env=os.environ | env, **streams)
            self.popen.stdout = os.fdopen(output, "rb")
        else:
            self.popen = subprocess.Popen(
                command,
                cwd=cwd,
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.pid = self.popen.pid
        self._lines = []
        self._is_read = False
        self._news = threading.Condition()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.kill()

    @property
    def output(self):
        return "".join(self._lines)

    def wait_for(self, pattern, *, times=1, timeout=30):
        with self._news:
            self._news.wait_for(lambda: self._is_read or len(re.findall(pattern, self.output)) >= times, timeout)
            assert len(re.findall(pattern, self.output)) >= times, f"never saw {pattern!r} in:\n{self.output}"
        return re.search(pattern, self.output)

    def wait(self, timeout=60):
        status = self.popen.wait(timeout)
        self._reader.join(10)
        return status

    def signal(self, number):
        self.popen.send_signal(number)

    def kill(self):
        if self.popen.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self.wait()

    def _read(self):
        with self.popen.stdout as stream:
            for line in stream:
                with self._news:
                    self._lines.append(line.decode(errors="replace"))
                    self._news.notify_all()
        with self._news:
            self._is_read = True
            self._news.notify_all()


@cache
def _fork_server():
    """Start this process's fork server, and return its address."""
    stack = ExitStack()
    atexit.register(stack.close)
    address = f"{stack.enter_context(tempfile.TemporaryDirectory())}/socket"
    command, pipe = [sys.executable, "-P", Path(__file__).with_name("fork_server.py"), address], subprocess.PIPE
    server = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True))
    assert server.stdout.readline(), "The fork server did not start"
    return address


def _forkable_module(command, env):
    # Python and the loader read these as a process starts.
    if any(name.startswith(("PYTHON", "LD_", "LC_", "LANG")) for name in env):
        return None
    return "forebay" if command[:1] == FOREBAY else "celery" if command[:3] == CELERY else None


def run(command, *, timeout=60, **options):
    """Returns the exit status and all that was printed, which never holds a traceback."""
    with Process(command, **options) as process:
        status = process.wait(timeout)
    assert "Traceback (most recent call last)" not in process.output, process.output
    return status, process.output


@cache
def redis_program():
    return asyncio.run(find_redis())


class RedisServer:
    def __init__(self, folder, *flags):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = connect(self.url)
        self._command = [redis_program(), "--bind", "127.0.0.1", "--port", self.port, "--dir", folder, "--save", ""]
        self._command += flags
        self._process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.client.close()
        self.kill()

    def start(self):
        self._process = Process(self._command)
        self._process.wait_for("Ready to accept connections")

    def kill(self):
        self._process.kill()

    def signal(self, number):
        self._process.signal(number)

    def queue_keys(self):
        return sorted(re.sub(r"^forebay:v\d:", "", key.decode()) for key in self.client.scan_iter("forebay*"))
