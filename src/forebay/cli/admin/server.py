"""`forebay server` lists the inference servers, and changes them for all workers and gateways while those run."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from forebay.cli import flags
from forebay.cli.admin.shared_redis import shared_redis
from forebay.errors import ConfigurationError
from forebay.humanize import counted
from forebay.terminal import say, say_json, table

if TYPE_CHECKING:
    from forebay.queue.admin.servers import Server

server = typer.Typer(no_args_is_help=True, help="List, add, drain and remove the servers of all workers and gateways.")

Url = Annotated[str, typer.Argument(metavar="URL", help="The server, such as http://gpu-2:8000.")]

_POLL_SECONDS = 0.1


@server.command("list")
def list_(as_json: flags.Json = False, redis_url: flags.RedisUrl = None) -> None:
    """List the servers that have been added here, and those that a worker or a gateway has from its settings."""
    from forebay.queue.admin.servers import list_servers

    with shared_redis(redis_url) as client:
        rows = list_servers(client)
    if as_json:
        say_json({"servers": [row.model_dump() for row in rows]})
    elif rows:
        header = ("SERVER", "STATE", "FOR", "REQUESTS", "USABLE BY", "MODELS", "PROBLEM")
        say(table(header, map(_cells, rows)))
    else:
        say("No server has been added, and no worker or gateway is running.")


@server.command()
def add(
    url: Url,
    weight: Annotated[float | None, typer.Option(metavar="W", help="Its share of the requests.")] = None,
    key_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Has its key, if that is not server_api_key. Redis keeps it.")
    ] = None,
    as_json: flags.Json = False,
    redis_url: flags.RedisUrl = None,
) -> None:
    """Give every worker and gateway a server, or put one back that was drained or removed."""
    from forebay.files.text import read_text
    from forebay.queue.admin.servers import add_server

    if (key := read_text(key_file).strip() if key_file else None) == "":
        raise ConfigurationError(f"--key-file {key_file} is empty.")
    with shared_redis(redis_url) as client:
        _show(add_server(client, url, weight=weight, api_key=key), as_json, "is added")


@server.command()
def drain(
    url: Url,
    wait: Annotated[bool, typer.Option("--wait", help="Return only when it has no request left.")] = False,
    as_json: flags.Json = False,
    redis_url: flags.RedisUrl = None,
) -> None:
    """Send a server no new request. Those that it has go on, and `forebay server add` ends the drain."""
    from forebay.queue.admin.servers import server_at, take_out

    with shared_redis(redis_url) as client:
        drained = take_out(client, url, "draining")
        while wait and drained.in_flight:
            time.sleep(_POLL_SECONDS)
            drained = server_at(client, drained.url)
    _show(drained, as_json, "is draining")


@server.command()
def remove(url: Url, as_json: flags.Json = False, redis_url: flags.RedisUrl = None) -> None:
    """Take a server from every worker and gateway, also one that their settings name. Its open requests go on."""
    from forebay.queue.admin.servers import take_out

    with shared_redis(redis_url) as client:
        _show(take_out(client, url, "removed"), as_json, "is removed")


def _users_of(row: "Server") -> str:
    return f"{counted(row.workers, 'worker')} and {counted(row.gateways, 'gateway')}"


def _cells(row: "Server") -> tuple[Any, ...]:
    whose = "all" if row.is_shared else "those that name it"
    return row.url, row.state, whose, row.in_flight, _users_of(row), ", ".join(row.models), row.problem


def _show(row: "Server", as_json: bool, change: str) -> None:
    if as_json:
        say_json(row.model_dump())
    elif row.state != "active":
        say(f"The server {row.url} {change}, and has {counted(row.in_flight, 'request')} left.")
    else:
        say(
            f"The server {row.url} {change}. So far {_users_of(row)} can use it."
            + f" {row.problem}" * bool(row.problem)
        )
