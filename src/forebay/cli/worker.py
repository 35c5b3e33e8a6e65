"""`forebay worker`."""

import os
import signal
import socket
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from forebay.cli import flags
from forebay.container import memory_limit
from forebay.errors import ConfigurationError

if TYPE_CHECKING:
    from forebay.runtime.app import App


def worker(
    app: Annotated[
        str | None, typer.Option("--app", "-A", metavar="MODULE", help="The module with your create_app() and tasks.")
    ] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(
            "--concurrency", "-c", min=1, metavar="N", help="Jobs at work at once in each process; 256 if unset."
        ),
    ] = None,
    processes: Annotated[
        int,
        typer.Option("--processes", min=1, max=256, metavar="N", help="Workers to run, each on a core of its own."),
    ] = 1,
    server: flags.Servers = None,
    redis_url: flags.RedisUrl = None,
    model: flags.Model = None,
    queues: Annotated[
        str | None, typer.Option("--queues", "-Q", metavar="NAMES", help="Celery queues to serve, comma-separated.")
    ] = None,
    loglevel: Annotated[
        str, typer.Option("--loglevel", "-l", metavar="LEVEL", callback=flags.log_level, help="INFO logs every job.")
    ] = "WARNING",
) -> None:
    """Take jobs from Redis and run them. `celery -A MODULE worker` starts the same worker."""
    from forebay.runtime.app import create_app
    from forebay.runtime.startup import wait_until_reachable
    from forebay.runtime.supervisor import Supervisor
    from forebay.settings import set_flags

    set_flags(servers=flags.joined(server), redis_url=redis_url, model=model)
    celery_app = _load(app) if app else create_app()

    def work(number: int) -> int:
        if port := celery_app.settings.metrics_port:
            celery_app.settings = celery_app.settings.model_copy(update={"metrics_port": port + number})
        # Celery's default name is the host's alone, and Flower shows two workers of one name as one.
        name = f"forebay-{os.getpid()}@{socket.gethostname()}"
        running = celery_app.Worker(hostname=name, concurrency=concurrency, queues=queues, loglevel=loglevel)
        running.start()
        return int(running.exitcode or 0)

    if processes == 1:
        raise typer.Exit(work(0))
    if (celery_app.settings.metrics_port or 0) + processes > 2**16:
        raise ConfigurationError(f"Bad setting metrics_port: {processes} processes need as many ports from there on")
    if not celery_app.settings.memory_bytes and (limit := memory_limit()):
        celery_app.settings = celery_app.settings.model_copy(update={"memory_bytes": limit // processes})
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    # Or each process would say what is wrong, and an outage at the start would be waited out for ever.
    celery_app.settings.require_servers()
    wait_until_reachable(celery_app.settings)
    raise typer.Exit(Supervisor(work, processes).run())


def _load(name: str) -> "App":
    from celery.app.utils import find_app

    from forebay.runtime.app import App

    # As with Celery's own command, the app is looked for in the working folder.
    sys.path.insert(0, os.getcwd())  # noqa: PTH109
    try:
        found = find_app(name)
    except ModuleNotFoundError as error:
        if not error.name or not name.startswith(error.name):
            raise
        raise ConfigurationError(f"--app {name}: no module named {error.name!r} here or on the import path") from None
    except AttributeError as error:
        if error.name not in ("app", "celery", name.rpartition(":")[2]):
            raise
        found = None
    if not isinstance(found, App):
        raise ConfigurationError(f"--app {name}: found no app there that forebay.create_app() made")
    return found
