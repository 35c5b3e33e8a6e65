"""Starts Forebay's and Celery's commands by forking a process that has already imported them.

The imports take over a second of CPU, and the tests run these commands about a thousand times. A forked command is a
real process with its own session, variables, folder, output and exit status. `pytest --no-fork` starts each one afresh.
"""

import atexit
import gc
import importlib
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from functools import cache

_PRELOADED = [
    "forebay.celery_app.app",
    "forebay.celery_worker.pool",
    "forebay.celery_worker.consumer",
    "forebay.celery_app.transport",
    "forebay.celery_app.backend",
    "forebay.gateway.serving",
    "forebay.client.client",
    "forebay.local.stack",
    "forebay.batch.rows.run",
    "forebay.batch.documents.run",
    "celery.bin.celery",
    "celery.apps.worker",
    "celery.app.builtins",
    "celery.worker.strategy",
    "celery.app.amqp",
    "celery.app.log",
]
_LARGEST_REQUEST = 2**17


class Forked:
    """Has the parts of `subprocess.Popen` that the tests use."""

    def __init__(self, module, arguments, cwd, env):
        self.returncode = None
        self._lock = threading.Lock()
        output, their_output = os.pipe()
        news, their_news = os.pipe()
        request = json.dumps({"module": module, "arguments": arguments, "cwd": str(cwd), "env": dict(env)})
        socket.send_fds(_server(), [request.encode()], [their_output, their_news])
        os.close(their_output)
        os.close(their_news)
        self.stdout = os.fdopen(output, "rb")
        self._news = news
        self.pid = self._read_number()

    def poll(self):
        return self._status_within(0)

    def wait(self, timeout=None):
        if self._status_within(timeout) is None:
            raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def _status_within(self, seconds):
        if not self._lock.acquire(timeout=-1 if seconds is None else seconds):
            return None
        try:
            if self.returncode is None:
                poller = select.poll()
                poller.register(self._news)
                if poller.poll(seconds and seconds * 1000):
                    self.returncode = self._read_number()
                    os.close(self._news)
        finally:
            self._lock.release()
        return self.returncode

    def _read_number(self):
        number = os.read(self._news, 8)
        assert number, "The fork server has died. Run it by hand: python tests/support/fork_server.py"
        return int.from_bytes(number, signed=True)


@cache
def _server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        process = subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs, start_new_session=True)
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours


def _next_command():
    """Serve until the tests end. It returns only in a new process, with the request that this is to run."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            request, pipes, *_ = socket.recv_fds(requests, _LARGEST_REQUEST, 2)
            if not request:
                os._exit(0)
            if not os.fork():
                break
            for pipe in pipes:
                os.close(pipe)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    output, news = pipes
    if pid := os.fork():
        # Only a parent can learn an exit status, so one stays behind to pass it on.
        os.close(output)
        os.write(news, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]).to_bytes(8, signed=True))
        os._exit(0)
    os.setsid()
    os.write(news, os.getpid().to_bytes(8))
    nothing = os.open(os.devnull, os.O_RDONLY)
    for source, target in ((nothing, 0), (output, 1), (output, 2)):
        os.dup2(source, target)
    for descriptor in (nothing, output, news):
        os.close(descriptor)
    return json.loads(request)


def _main():
    from forebay import cli

    for name in [*_PRELOADED, *(module.name for module in pkgutil.iter_modules(cli.__path__, "forebay.cli."))]:
        importlib.import_module(name)
    # Or each collection would copy the shared pages.
    gc.freeze()
    request = _next_command()
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    tempfile.tempdir = None
    sys.argv[1:] = request["arguments"]
    runpy.run_module(request["module"], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main()
