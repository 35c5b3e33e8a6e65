"""The flags that several commands share."""

from typing import Annotated

import typer

Servers = Annotated[
    list[str] | None,
    typer.Option("--server", metavar="URL", help="An inference server, such as http://gpu-1:8000. Repeat for more."),
]
RedisUrl = Annotated[str | None, typer.Option("--redis-url", metavar="URL", help="The shared Redis.")]
Model = Annotated[str | None, typer.Option("--model", metavar="NAME", help="The model for requests that name none.")]
Concurrency = Annotated[int, typer.Option("--concurrency", "-c", min=1, metavar="N", help="Jobs at work at once.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def joined(servers: list[str] | None) -> str | None:
    """In the form of FOREBAY_SERVERS, so that a flag can hold a comma-separated list too."""
    return ",".join(servers) if servers else None
