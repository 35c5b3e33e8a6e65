"""The process of the worker or the gateway that `forebay serve` starts. Its options come on standard input."""

import json
import math
import os
import sys
import warnings
from typing import Any

from celery import signals
from celery.exceptions import SecurityWarning

from forebay.celery_worker.startup import load_app, worker_name
from forebay.errors import ForebayError
from forebay.local.serving import READY_MARK
from forebay.settings import Settings, set_flags


def _say_ready(*_: object, **__: object) -> None:
    # Celery sends what is printed to the log, where its level may hide it.
    print(READY_MARK, file=sys.__stdout__, flush=True)


def _worker(order: dict[str, Any]) -> int:
    # It tells root to pass --uid, which is no flag of the command that the user ran.
    warnings.filterwarnings("ignore", category=SecurityWarning)
    settings = order["settings"]
    # As a variable it leaves alone an app for another cell, and reaches the programs that a task starts.
    if order["has_own_redis"]:
        os.environ["FOREBAY_REDIS_URL"] = settings["redis_url"]
    set_flags(**order["flags"])
    app = load_app(order["app"])
    changes = {"startup_wait_seconds": math.inf, "log_format": settings["log_format"]}
    app.settings = app.settings.model_copy(update=changes)
    signals.worker_ready.connect(_say_ready)
    worker = app.Worker(
        hostname=worker_name(),
        loglevel=order["log_level"],
        quiet=True,
        without_gossip=True,
        # A server may take minutes to load its model. Meanwhile other tasks run, and `forebay why` names the server.
        needs_server=False,
    )
    worker.start()
    return int(worker.exitcode or 0)


def _gateway(order: dict[str, Any]) -> int:
    from forebay.gateway.serving import serve

    settings = Settings.model_validate(order["settings"])
    return serve(settings, order["host"], order["port"], order["log_level"], on_ready=_say_ready)


if __name__ == "__main__":
    try:
        sys.exit({"worker": _worker, "gateway": _gateway}[sys.argv[1]](json.load(sys.stdin)))
    except ForebayError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
