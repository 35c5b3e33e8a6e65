"""Lists, adds, drains and removes the servers of all workers and gateways."""

import time
from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel

from forebay.errors import ConfigurationError
from forebay.queue.admin.status import read_brief_status
from forebay.queue.admin.status_models import ServerHealth, ServerReport, Status
from forebay.queue.connection import Redis
from forebay.queue.shared_servers import SharedServer, read_shared, store_shared
from forebay.settings import load_server

_PATIENCE_SECONDS = 8
_POLL_SECONDS = 0.1


class Server(BaseModel):
    url: str
    state: Literal["active", "draining", "removed"]
    health: ServerHealth | None
    """This is None if nothing that runs has the server."""
    is_overloaded: bool
    is_shared: bool
    in_flight: int
    limit: int | None
    workers: int
    gateways: int
    """This and `workers` count those that can use it."""
    models: list[str]
    problem: str | None


def list_servers(client: Redis, status: Status | None = None) -> list[Server]:
    status, shared = status or read_brief_status(client), read_shared(client)
    known = {each.url: each for each in status.servers}
    alive = {"workers": status.workers, "gateways": status.gateways}
    views = [(kind, view) for kind, all_ in alive.items() for each in all_ if each.is_alive for view in each.servers]
    servers = []
    for url in sorted({*shared, *(view.url for _, view in views)}):
        entry, own = shared.get(url) or SharedServer(), [(kind, view) for kind, view in views if view.url == url]
        users = {name: sum(view.is_ready and bool(view.models) for kind, view in own if kind == name) for name in alive}
        seen = known.get(url)
        servers.append(
            Server(
                url=url,
                state=entry.state,
                health=seen.health if seen else None,
                is_overloaded=bool(seen and seen.is_overloaded),
                is_shared=entry.is_added,
                in_flight=seen.in_flight if seen else 0,
                limit=seen.limit if seen else None,
                models=sorted({model for _, view in own for model in view.models}),
                problem=next((view.problem for _, view in own if view.problem), None),
                **users,
            )
        )
    return servers


def server_at(client: Redis, url: str) -> Server:
    return next(server for server in list_servers(client) if server.url == url)


def add_server(client: Redis, url: str, *, weight: float | None = None, api_key: str | None = None) -> Server:
    """Give every worker and gateway a server, or put one back that was drained or removed."""
    options = {name: value for name, value in (("weight", weight), ("api_key", api_key)) if value is not None}
    url = _checked(url, **options)
    earlier = read_shared(client).get(url) or SharedServer()
    store_shared(client, url, earlier.model_copy(update={"state": "active", "is_added": True, **options}))
    # An entry that stands for several addresses is in no report under its own name.
    if url.startswith("http"):
        _until_all_report(client, url, lambda view: bool(view and ((view.is_ready and view.models) or view.problem)))
    return server_at(client, url)


def take_out(client: Redis, url: str, state: Literal["draining", "removed"]) -> Server:
    """Have the server get no new request. Those that it has go on."""
    url, known = _checked(url), {server.url: server.state for server in list_servers(client)}
    if url.startswith("http") and url not in known:
        raise ConfigurationError(f"No worker or gateway has the server {url}. They have: {', '.join(known) or 'none'}")
    if state == "draining" and known.get(url) == "removed":
        raise ConfigurationError(f"The server {url} has been removed already")
    earlier = read_shared(client).get(url) or SharedServer()
    kept = earlier if state == "draining" else SharedServer(is_added=earlier.is_added)
    store_shared(client, url, kept.model_copy(update={"state": state}))
    _until_all_report(client, url, lambda view: not (view and view.is_ready))
    return server_at(client, url)


def _checked(url: str, **options: Any) -> str:
    """Return the URL in the form by which workers know the server."""
    try:
        return load_server(url=url, **options).url
    except ConfigurationError as error:
        raise ConfigurationError(str(error).replace("Bad setting servers", "Bad server")) from None


def _until_all_report(client: Redis, url: str, is_settled: Callable[[ServerReport | None], bool]) -> None:
    """Wait a while until each worker and gateway has taken the change in, so that it holds when the call returns."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        status = read_brief_status(client)
        alive = (each for each in (*status.workers, *status.gateways) if each.is_alive)
        if all(is_settled(next((view for view in each.servers if view.url == url), None)) for each in alive):
            return
        time.sleep(_POLL_SECONDS)
