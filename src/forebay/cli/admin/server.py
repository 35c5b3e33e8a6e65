"""`forebay server` lists the inference servers, and changes them for all workers and gateways while those run."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from forebay.cli import flags
from forebay.cli.admin.shared_redis import shared_redis
from forebay.errors import ConfigurationError
from forebay.humanize import counted
from forebay.terminal import say, say_json, table

if TYPE_CHECKING:
    from forebay.queue.admin.status import ServerReport
    from forebay.queue.connection import Redis

server = typer.Typer(no_args_is_help=True, help="List, add, drain and remove the servers of all workers and gateways.")

Url = Annotated[str, typer.Argument(metavar="URL", help="The server, such as http://gpu-2:8000.")]

_PATIENCE_SECONDS = 8
_POLL_SECONDS = 0.1


@server.command("list")
def list_(as_json: flags.Json = False, redis_url: flags.RedisUrl = None) -> None:
    """List the servers that have been added here, and those that a worker or a gateway has from its settings."""
    with shared_redis(redis_url) as client:
        rows = _rows(client)
    if as_json:
        say_json({"servers": rows})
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
    from forebay.queue.shared_servers import SharedServer, read_shared, store_shared

    given = {"weight": weight, "api_key": key_file and read_text(key_file).strip()}
    if given["api_key"] == "":
        raise ConfigurationError(f"--key-file {key_file} is empty.")
    options = {name: value for name, value in given.items() if value is not None}
    url = _checked(url, **options)
    with shared_redis(redis_url) as client:
        earlier = read_shared(client).get(url) or SharedServer()
        store_shared(client, url, earlier.model_copy(update={"state": "active", "is_added": True, **options}))
        # An entry that stands for several addresses is in no report under its own name.
        if url.startswith("http"):
            _until_all_report(
                client, url, lambda view: bool(view and ((view.is_ready and view.models) or view.problem))
            )
        _show(client, url, as_json, "is added")


@server.command()
def drain(
    url: Url,
    wait: Annotated[bool, typer.Option("--wait", help="Return only when it has no request left.")] = False,
    as_json: flags.Json = False,
    redis_url: flags.RedisUrl = None,
) -> None:
    """Send a server no new request. Those that it has go on, and `forebay server add` ends the drain."""
    with shared_redis(redis_url) as client:
        url = _set_state(client, url, "draining")
        _until_all_report(client, url, lambda view: not (view and view.is_ready))
        while wait and _row_of(client, url)["in_flight"]:
            time.sleep(_POLL_SECONDS)
        _show(client, url, as_json, "is draining")


@server.command()
def remove(url: Url, as_json: flags.Json = False, redis_url: flags.RedisUrl = None) -> None:
    """Take a server from every worker and gateway, also one that their settings name. Its open requests go on."""
    with shared_redis(redis_url) as client:
        url = _set_state(client, url, "removed")
        _until_all_report(client, url, lambda view: not (view and view.is_ready))
        _show(client, url, as_json, "is removed")


def _checked(url: str, **options: object) -> str:
    """Return the URL in the form by which workers know the server."""
    from forebay.settings import load_server

    try:
        return load_server(url=url, **options).url
    except ConfigurationError as error:
        raise ConfigurationError(str(error).replace("Bad setting servers", "Bad server")) from None


def _set_state(client: "Redis", url: str, state: Literal["draining", "removed"]) -> str:
    from forebay.queue.shared_servers import SharedServer, read_shared, store_shared

    url, known = _checked(url), {row["url"]: row["state"] for row in _rows(client)}
    if url.startswith("http") and url not in known:
        raise ConfigurationError(f"No worker or gateway has the server {url}. They have: {', '.join(known) or 'none'}")
    if state == "draining" and known.get(url) == "removed":
        raise ConfigurationError(f"The server {url} has been removed already")
    earlier = read_shared(client).get(url) or SharedServer()
    kept = earlier if state == "draining" else SharedServer(is_added=earlier.is_added)
    store_shared(client, url, kept.model_copy(update={"state": state}))
    return url


def _until_all_report(client: "Redis", url: str, is_settled: "Callable[[ServerReport | None], bool]") -> None:
    """Wait a while until each worker and gateway has taken the change in, so that it holds when the command ends."""
    from forebay.queue.admin.status import read_brief_status

    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        status = read_brief_status(client)
        alive = (each for each in (*status.workers, *status.gateways) if each.is_alive)
        if all(is_settled(next((view for view in each.servers if view.url == url), None)) for each in alive):
            return
        time.sleep(_POLL_SECONDS)


def _rows(client: "Redis") -> list[dict[str, Any]]:
    from forebay.queue.admin.status import read_brief_status
    from forebay.queue.shared_servers import SharedServer, read_shared

    status, shared = read_brief_status(client), read_shared(client)
    in_flight = {each.url: each.in_flight for each in status.servers}
    alive = {"workers": status.workers, "gateways": status.gateways}
    views = [(kind, view) for kind, all_ in alive.items() for each in all_ if each.is_alive for view in each.servers]
    rows = []
    for url in sorted({*shared, *(view.url for _, view in views)}):
        entry, own = shared.get(url) or SharedServer(), [(kind, view) for kind, view in views if view.url == url]
        rows.append(
            {"url": url, "state": entry.state, "is_shared": entry.is_added, "in_flight": in_flight.get(url, 0)}
            | {name: sum(view.is_ready and bool(view.models) for kind, view in own if kind == name) for name in alive}
            | {"models": sorted({model for _, view in own for model in view.models})}
            | {"problem": next((view.problem for _, view in own if view.problem), None)}
        )
    return rows


def _row_of(client: "Redis", url: str) -> dict[str, Any]:
    return next(row for row in _rows(client) if row["url"] == url)


def _users_of(row: dict[str, Any]) -> str:
    return f"{counted(row['workers'], 'worker')} and {counted(row['gateways'], 'gateway')}"


def _cells(row: dict[str, Any]) -> tuple[Any, ...]:
    whose = "all" if row["is_shared"] else "those that name it"
    return row["url"], row["state"], whose, row["in_flight"], _users_of(row), ", ".join(row["models"]), row["problem"]


def _show(client: "Redis", url: str, as_json: bool, change: str) -> None:
    row = _row_of(client, url)
    if as_json:
        say_json(row)
    elif row["state"] != "active":
        say(f"The server {url} {change}, and has {counted(row['in_flight'], 'request')} left.")
    else:
        say(
            f"The server {url} {change}. So far {_users_of(row)} can use it."
            + f" {row['problem']}" * bool(row["problem"])
        )
