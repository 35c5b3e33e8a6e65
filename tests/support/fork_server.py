"""A program that imports Forebay once, and then forks a command for each request that `forking.py` sends it."""

import gc
import importlib.metadata
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

_PRELOADED = """
    forebay.cli forebay.runs.dry_run forebay.batch.documents.run forebay.local.stack
    forebay.celery_app.transport forebay.celery_app.control forebay.celery_worker.startup forebay.celery_worker.consumer
    forebay.gateway.serving forebay.client.client forebay.simulator.server forebay.schemas.off_loop
    celery.bin.celery celery.apps.worker celery.worker.strategy celery.worker.components celery.app.amqp celery.app.log
    billiard.pool certifi uvloop uvicorn.protocols.http.httptools_impl
"""


def _next_request(address):
    """Serve until standard input is closed. This returns only in a new process, with the request that it is to run."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as requests:
        requests.bind(address)
        print("ready", flush=True)
        while select.select([requests, 0], [], [])[0] == [requests]:
            request, descriptors, *_ = socket.recv_fds(requests, 2**17, 3)
            if not os.fork():
                break
            for descriptor in descriptors:
                os.close(descriptor)
        else:
            os._exit(0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    stdin, stdout, news = descriptors
    if pid := os.fork():
        os.close(stdin)
        os.close(stdout)
        _watch(pid, news)
    os.setsid()
    os.write(news, os.getpid().to_bytes(8))
    for source, target in ((stdin, 0), (stdout, 1), (stdout, 2)):
        os.dup2(source, target)
    for descriptor in descriptors:
        os.close(descriptor)
    return json.loads(request)


def _watch(pid, news):
    """Pass on the command's exit status, which only a parent can learn. Kill it if its starter ends first."""

    def kill_when_unwanted():
        poller = select.poll()
        poller.register(news, 0)
        poller.poll()
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)

    threading.Thread(target=kill_when_unwanted, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(BrokenPipeError):
        os.write(news, status.to_bytes(8, signed=True))
    os._exit(0)


def main(address):
    # Celery scans all installed packages for each kind of plugin.
    importlib.metadata.entry_points = cache(importlib.metadata.entry_points)
    for group in ("celery.result_backends", "celery.commands", "kombu.serializers"):
        importlib.metadata.entry_points(group=group)
    for name in _PRELOADED.split():
        importlib.import_module(name)
    # The private worker of a forked `forebay run` is forked too.
    command = sys.modules["forebay.local.worker"].COMMAND
    command[1:-1] = ["-I", "-S", str(Path(__file__).with_name("forking.py")), address]
    # Or each collection would copy the shared pages.
    gc.freeze()
    request = _next_request(address)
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
    main(sys.argv[1])
