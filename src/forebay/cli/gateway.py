"""`forebay gateway` serves OpenAI's API in front of the queue."""

from typing import Annotated

import typer

from forebay.cli import flags
from forebay.system.extras import require_extra


def require_gateway() -> None:
    modules = ("fastapi", "fastapi_offline", "fsspec", "httptools", "python_multipart", "standardwebhooks", "uvicorn")
    require_extra("gateway", modules, "The gateway needs FastAPI, Uvicorn and fsspec.")


def gateway(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free port.")] = 8080,
    host: flags.Host = "127.0.0.1",
    server: flags.Servers = None,
    redis_url: flags.RedisUrl = None,
    model: flags.Model = None,
    loglevel: Annotated[
        str,
        typer.Option("--loglevel", "-l", metavar="LEVEL", callback=flags.log_level, help="INFO logs every request."),
    ] = "WARNING",
) -> None:
    """Serve OpenAI's Files, Batches and inference routes, single jobs, and the console."""
    from forebay.settings import load_settings

    require_gateway()
    settings = load_settings(servers=flags.joined(server), redis_url=redis_url, model=model)

    from forebay.gateway.serving import serve

    raise typer.Exit(serve(settings, host, port, loglevel))
