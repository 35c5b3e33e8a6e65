"""`forebay serve` runs a durable Redis, a worker and the gateway together."""

import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from forebay.cli import flags
from forebay.cli.gateway import require_gateway
from forebay.errors import ConfigurationError, ForebayError

if TYPE_CHECKING:
    from forebay.settings import Settings

_REDIS_PORT = 6379


def serve(
    server: flags.Servers = None,
    data: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Keeps the jobs and files; ~/.local/share/forebay if unset.")
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="The gateway's; 0 takes a free one.")] = 8080,
    redis_port: Annotated[
        int | None, typer.Option(min=1, max=65535, metavar="N", help="That of its own Redis; 6379 if unset.")
    ] = None,
    host: flags.Host = "127.0.0.1",
    app: flags.App = None,
    redis_url: flags.RedisUrl = None,
    model: flags.Model = None,
    loglevel: Annotated[
        str, typer.Option("--loglevel", "-l", metavar="LEVEL", callback=flags.log_level, help="INFO logs every job.")
    ] = "WARNING",
) -> None:
    """Run a durable Redis, a worker and the gateway together, and start again any that dies."""
    from forebay.runs.interrupts import Interrupts

    with suppress(KeyboardInterrupt):
        interrupts = Interrupts()
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
        require_gateway()

        from forebay.celery_worker.startup import load_app
        from forebay.local import serving
        from forebay.local.process import free_port
        from forebay.local.service import StartFailed
        from forebay.settings import set_flags
        from forebay.settings.loading import default_data_folder
        from forebay.telemetry.logs import set_up_logs

        given = {"servers": flags.joined(server), "redis_url": redis_url, "model": model}
        set_flags(**given)
        settings = load_app(app).settings
        settings.require_servers()
        if data == "":
            raise ConfigurationError("--data is empty. Name a folder, or leave the flag out.")
        folder = Path(data or default_data_folder()).expanduser().absolute()
        redis_port = _own_redis_port(settings.redis_url, redis_port)
        settings = _for_the_parts(settings, folder, redis_port)
        set_up_logs(settings.log_format, loglevel)
        plan = serving.ServeOptions(settings, given, folder, redis_port, host, port or free_port(), app, loglevel)
        try:
            interrupts.run(serving.serve(plan))
        except* ForebayError as errors:
            first: BaseException = errors
            while isinstance(first, BaseExceptionGroup):
                first = first.exceptions[0]
            if isinstance(first, StartFailed):
                print(first, file=sys.stderr)
                sys.exit(first.status or 1)
            raise first from None


def _own_redis_port(url: str | None, port: int | None) -> int | None:
    """Return the port of the Redis to start, or None if `redis_url` names one to use."""
    from forebay.settings.redis_url import parse_redis_url, public_url

    if url is None or port is None:
        return None if url else port or _REDIS_PORT
    # The shell that has the variable for its programs has it for this command too.
    parts = parse_redis_url(url)
    if parts.hosts not in ((("localhost", port),), (("127.0.0.1", port),)) or parts.login or parts.is_tls:
        raise ConfigurationError(f"--redis-port starts a Redis, but redis_url is {public_url(url)}. Leave out one.")
    return port


def _for_the_parts(settings: "Settings", folder: Path, redis_port: int | None) -> "Settings":
    files_url = settings.gateway.files_url or str(folder / "files")
    changes: dict[str, Any] = {"gateway": settings.gateway.model_copy(update={"files_url": files_url})}
    changes["redis_url"] = settings.redis_url or f"redis://localhost:{redis_port}/0"
    # The parts write to a pipe, and cannot tell whether a person reads it.
    if settings.log_format == "auto":
        changes["log_format"] = "text" if sys.stderr.isatty() else "json"
    return settings.model_copy(update=changes)
