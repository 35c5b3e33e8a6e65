"""The servers that an operator has added, drained or removed for all workers and gateways."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, SecretStr

from forebay.queue.connection import AsyncRedis, Redis
from forebay.queue.producer import write_when_full
from forebay.settings import ServerSettings

_KEY = "forebay:v2:servers"


class SharedServer(BaseModel):
    state: Literal["active", "draining", "removed"] = "active"
    is_added: bool = False
    """If this is false, it is a server only for those whose settings name it."""
    weight: float | None = None
    api_key: str | None = None


SharedServers = Mapping[str, SharedServer]


def read_shared(client: Redis) -> dict[str, SharedServer]:
    return _parse(client.hgetall(_KEY))


async def read_shared_async(client: AsyncRedis) -> dict[str, SharedServer]:
    return _parse(await client.hgetall(_KEY))


def store_shared(client: Redis, url: str, server: SharedServer) -> None:
    write_when_full("HSET", _KEY, url, server.model_dump_json(exclude_defaults=True)).run(client)


def with_shared(own: tuple[ServerSettings, ...], shared: SharedServers) -> tuple[ServerSettings, ...]:
    """Return the servers of a process: those of its settings, as the operator has changed them, and the added ones."""
    entries = {server.url: server for server in own}
    for url, server in shared.items():
        if server.state == "removed":
            entries.pop(url, None)
        elif server.is_added:
            given = {"weight": server.weight, "api_key": None if server.api_key is None else SecretStr(server.api_key)}
            changes = {name: value for name, value in given.items() if value is not None}
            entries[url] = (entries.get(url) or ServerSettings(url=url)).model_copy(update=changes)
    return tuple(entries.values())


def _parse(stored: Any) -> dict[str, SharedServer]:
    return {url.decode(): SharedServer.model_validate_json(text) for url, text in sorted(stored.items())}
