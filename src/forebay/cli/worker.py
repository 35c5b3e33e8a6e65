"""`forebay worker` starts a worker, which takes jobs from Redis and calls the servers."""

from typing import Annotated

import typer

from forebay.cli import flags
from forebay.errors import ConfigurationError
from forebay.system.limits import memory_limit
from forebay.system.signals import exit_at_sigterm


def worker(
    app: flags.App = None,
    concurrency: Annotated[
        int | None,
        typer.Option(
            "--concurrency", "-c", min=1, metavar="N", help="Jobs at work at once in each process; 256 if unset."
        ),
    ] = None,
    processes: Annotated[
        int, typer.Option("--processes", min=1, max=256, metavar="N", help="Workers to run, each on a core of its own.")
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
    from forebay.celery_worker.startup import load_app, wait_until_reachable, worker_name
    from forebay.settings import set_flags
    from forebay.worker.supervisor import Supervisor

    set_flags(servers=flags.joined(server), redis_url=redis_url, model=model)
    celery_app = load_app(app)

    def work(number: int) -> int:
        if port := celery_app.settings.metrics_port:
            celery_app.settings = celery_app.settings.model_copy(update={"metrics_port": port + number})
        running = celery_app.Worker(hostname=worker_name(), concurrency=concurrency, queues=queues, loglevel=loglevel)
        running.start()
        return int(running.exitcode or 0)

    if processes == 1:
        raise typer.Exit(work(0))
    if (celery_app.settings.metrics_port or 0) + processes > 2**16:
        raise ConfigurationError(f"Bad setting metrics_port: {processes} processes need as many ports from there on")
    if not celery_app.settings.memory_bytes and (limit := memory_limit()):
        celery_app.settings = celery_app.settings.model_copy(update={"memory_bytes": limit // processes})
    exit_at_sigterm()
    # Or each process would say what is wrong, and an outage at the start would be waited out for ever.
    wait_until_reachable(celery_app.settings)
    raise typer.Exit(Supervisor(work, processes).run())
