"""The flags that several commands share."""

import math
from typing import Annotated

import typer

from forebay.errors import ConfigurationError

Servers = Annotated[
    list[str] | None,
    typer.Option("--server", metavar="URL", help="An inference server, such as http://gpu-1:8000. Repeat for more."),
]
RedisUrl = Annotated[str | None, typer.Option("--redis-url", metavar="URL", help="The shared Redis.")]
Model = Annotated[str | None, typer.Option("--model", metavar="NAME", help="The model for requests that name none.")]
App = Annotated[
    str | None, typer.Option("--app", "-A", metavar="MODULE", help="The module with your create_app() and tasks.")
]
Host = Annotated[str, typer.Option("--host", help="The address to listen on. Any but loopback needs a key.")]
Concurrency = Annotated[int, typer.Option("--concurrency", "-c", min=1, metavar="N", help="Jobs at work at once.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def joined(servers: list[str] | None) -> str | None:
    """Join a repeated flag as FOREBAY_SERVERS is written, so that one flag can hold a comma-separated list too."""
    return ",".join(servers) if servers else None


def log_level(name: str) -> str:
    if name.upper() not in ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"):
        raise ConfigurationError("--loglevel is one of DEBUG, INFO, WARNING, ERROR and CRITICAL")
    return name.upper()


def finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter("it has to be a number")
    return value


MaxTokens = Annotated[int | None, typer.Option("--max-tokens", min=1, metavar="N", help="The longest answer.")]
Temperature = Annotated[
    float | None,
    typer.Option("--temperature", min=0, metavar="T", callback=finite, help="0 takes the likeliest token."),
]
RetryFailed = Annotated[bool, typer.Option("--retry-failed", help="Run again what failed in the output.")]
Encoding = Annotated[
    str | None, typer.Option("--encoding", metavar="NAME", help="If it is not UTF-8: cp1252 for Western Excel, say.")
]
Sheet = Annotated[
    str | None, typer.Option("--sheet", metavar="NAME", help="Of a workbook, if several sheets have the columns.")
]
Attempts = Annotated[
    int, typer.Option("--attempts", min=1, max=10, metavar="N", help="How often to ask for an answer that fits.")
]
KeepGoing = Annotated[bool, typer.Option("--keep-going", help="Go on though the first ones all fail alike.")]
BatchName = Annotated[str | None, typer.Option("--name", metavar="NAME", help="The batch's; its output's if unset.")]
BatchTenant = Annotated[str | None, typer.Option("--tenant", metavar="NAME", help="Who is charged for the batch.")]
BatchLane = Annotated[
    str | None, typer.Option("--lane", metavar="LANE", help="critical, default, batch or sheddable; batch at first.")
]
Deadline = Annotated[
    str | None, typer.Option("--deadline", metavar="WHEN", help="When it should be done, such as 8h or 08:00.")
]
Detach = Annotated[
    bool, typer.Option("--detach", help="Hand the batch to the gateway. The same command, later, writes the output.")
]
MaxPixels = Annotated[
    int, typer.Option("--max-pixels", min=10_000, max=50_000_000, metavar="N", help="A larger picture is scaled down.")
]
OUTPUT_KINDS = "as a file or a URL: .jsonl, .json, .csv, .tsv, .xlsx or .parquet."
