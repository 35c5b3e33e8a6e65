"""Runs a private worker: that of a run with no shared Redis, or that of a test with the tasks of its program."""

import importlib
import json
import logging
import sys
import warnings
from typing import Any

from celery import signals
from celery.exceptions import SecurityWarning

from forebay.celery_app.app import App, create_app
from forebay.celery_worker import consumer, pool  # noqa: F401  Celery would import them only after the order has come.
from forebay.local.worker import READY_MARK
from forebay.settings.loading import set_flags


def main() -> None:
    order = json.load(sys.stdin)
    # It tells root to pass --uid, which is no flag of the command that the user ran.
    warnings.filterwarnings("ignore", category=SecurityWarning)
    # This Redis is meant to keep nothing.
    logging.getLogger("forebay.queue.admin.durability").setLevel(logging.ERROR)
    app, options = _for_a_test(order["app"]) if "app" in order else _for_a_run(order)
    app.conf.update(worker_log_format="%(message)s", worker_redirect_stdouts=False)
    signals.worker_ready.connect(lambda **_: print(READY_MARK, flush=True), weak=False)
    worker = app.Worker(quiet=True, without_gossip=True, without_heartbeat=True, without_mingle=True, **options)
    worker.start()
    sys.exit(worker.exitcode)


def _for_a_run(order: dict[str, Any]) -> tuple[App, dict[str, Any]]:
    app = create_app(**order["settings"])
    app.conf.worker_enable_remote_control = False
    # The output and the summary already tell of each failed row.
    logging.getLogger("forebay.celery_app.builtin").setLevel(logging.ERROR)
    return app, {"concurrency": order["concurrency"]}


def _for_a_test(order: dict[str, Any]) -> tuple[App, dict[str, Any]]:
    sys.path[:] = order["path"]
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    set_flags(**order["flags"], show_exception_text=True, log_format="text")
    module, variable = order["holder"] or (None, "")
    app = getattr(importlib.import_module(module), variable) if module else create_app()
    for name in order["modules"]:
        importlib.import_module(name)
    return app, {"queues": order["queues"]}


if __name__ == "__main__":
    main()
