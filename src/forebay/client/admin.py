"""Asking servers about themselves, and changing their adapters. None of this is retried or held to a limit."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from forebay import errors
from forebay.protocol.errors import error_from_reply
from forebay.protocol.replies import ModelCard
from forebay.protocol.requests import Body, encode
from forebay.protocol.routes import COMPLETE
from forebay.protocol.server_metrics import ServerMetrics, parse_metrics
from forebay.servers.pool import ServerPool
from forebay.servers.server import Server

T = TypeVar("T")

_TIMEOUT_SECONDS = 4


@dataclass(frozen=True)
class ServerHealth:
    live: bool
    """Whether it answers /health without calling its engine dead."""
    ready: bool
    """Whether it is live and this client would send it a request now."""
    problem: str | None = None


@dataclass(frozen=True)
class Health:
    """The health of all servers. `live` and `ready` hold if they do for any server, and its truth is `ready`."""

    live: bool
    ready: bool
    servers: dict[str, ServerHealth]

    def __bool__(self) -> bool:
        return self.ready


async def list_models(servers: ServerPool) -> list[ModelCard]:
    async def cards(server: Server) -> tuple[ModelCard, ...]:
        await _refresh(server)
        return server.catalog.cards if server.catalog else ()

    merged: dict[str, ModelCard] = {}
    for url, found in (await _from_each(servers, None, cards)).items():
        for card in found:
            merged.setdefault(card.id, card.model_copy(update={"servers": []})).servers.append(url)
    return list(merged.values())


async def check_health(servers: ServerPool, url: str | None) -> Health:
    found = await asyncio.gather(*map(_health, chosen := await _chosen(servers, url)))
    by_url = {server.url: health for server, health in zip(chosen, found, strict=True)}
    return Health(any(health.live for health in found), any(health.ready for health in found), by_url)


async def read_metrics(servers: ServerPool, url: str | None) -> dict[str, ServerMetrics]:
    async def read(server: Server) -> ServerMetrics:
        return parse_metrics(await _ask(server, "/metrics"))

    return await _from_each(servers, url, read)


async def read_versions(servers: ServerPool, url: str | None) -> dict[str, str]:
    async def read(server: Server) -> str:
        try:
            return str(json.loads(await _ask(server, "/version"))["version"])
        except (ValueError, LookupError, TypeError, RecursionError):
            raise errors.UnexpectedFormat(f"{server.url}/version names no version", 200) from None

    return await _from_each(servers, url, read)


async def load_adapter(servers: ServerPool, name: str, path: str, url: str | None, model: str | None) -> list[str]:
    """Load an adapter on each server that lacks it. After a failure the call can safely be made again."""
    chosen = await _refreshed(servers, url)
    if url is None:
        base = servers.place(COMPLETE, model).model
        chosen = [server for server in chosen if server.catalog is None or server.catalog.offers(base)]

    async def load(server: Server) -> None:
        known = _adapter(server, name)
        if not (known and known.root == path):
            body = {"lora_name": name, "lora_path": path, "load_inplace": known is not None}
            await _change(server, "/v1/load_lora_adapter", body, servers.settings.request_timeout_seconds)

    return await _on_all(chosen, load)


async def unload_adapter(servers: ServerPool, name: str, url: str | None) -> list[str]:
    chosen = await _refreshed(servers, url)
    if not any(_adapter(server, name) for server in chosen):
        raise errors.InvalidModel(f"No server has the adapter {name!r}")

    async def unload(server: Server) -> None:
        await _change(server, "/v1/unload_lora_adapter", {"lora_name": name}, servers.settings.request_timeout_seconds)

    return await _on_all([server for server in chosen if _adapter(server, name)], unload)


def _adapter(server: Server, name: str) -> ModelCard | None:
    return next(
        (card for card in (server.catalog.cards if server.catalog else ()) if card.id == name and card.parent), None
    )


async def _change(server: Server, path: str, body: Body, timeout: float) -> None:
    reply = await server.connection.send(path, encode(body), timeout, setting="request_timeout_seconds")
    if reply.status_code != 200:
        error = error_from_reply(reply.status_code, server.connection.without_key(reply.content))
        if error.status == 404 and error.message == "Not Found":
            hint = "Start vLLM with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
            raise errors.RequestError(f"{server.url} does not let adapters be changed. {hint}", 404, error.body)
        raise type(error)(f"{server.url}: {error.message}", error.status, error.body)
    await server.refresh()


async def _health(server: Server) -> ServerHealth:
    """Check one server. vLLM has no route for readiness, but listens only once its model is loaded."""
    try:
        status = (await server.connection.send("/health", None, _TIMEOUT_SECONDS)).status_code
    except errors.InferenceError as error:
        return ServerHealth(False, False, error.message)
    if status >= 500:
        return ServerHealth(False, False, f"/health answered {status}")
    if server.catalog is None or server.problem:
        await server.refresh()
    else:
        await server.read_metrics()
    if server.problem:
        return ServerHealth(True, False, server.problem.message)
    if server.progress.is_hung:
        return ServerHealth(True, False, "It shows no progress")
    if server.is_ready:
        return ServerHealth(True, True)
    reason = (
        "It is drained"
        if server.is_draining
        else "It asked for a pause"
        if server.is_healthy
        else "Its breaker is open"
    )
    return ServerHealth(True, False, reason)


async def _ask(server: Server, path: str) -> bytes:
    reply = await server.connection.send(path, None, _TIMEOUT_SECONDS)
    if reply.status_code in (404, 405):
        raise errors.UnexpectedFormat(f"{server.url} has no {path}", reply.status_code)
    if reply.status_code != 200:
        raise error_from_reply(reply.status_code, server.connection.without_key(reply.content))
    return reply.content


async def _refresh(server: Server) -> None:
    if not await server.refresh() and server.problem and not server.is_asleep:
        raise server.problem


async def _refreshed(servers: ServerPool, url: str | None) -> list[Server]:
    await _from_each(servers, url, _refresh)
    return await _chosen(servers, url)


async def _chosen(servers: ServerPool, url: str | None) -> list[Server]:
    await servers.registry.follow_addresses()
    return servers.registry.named(url) if url else servers.all


async def _from_each(servers: ServerPool, url: str | None, ask: Callable[[Server], Awaitable[T]]) -> dict[str, T]:
    """Ask each server, and return the answers by URL. It raises only if every server fails."""
    answers, problems = await _try_each(await _chosen(servers, url), ask)
    if not answers:
        raise next(iter(problems), errors.ServerUnreachable("The client has no server at the moment"))
    return answers


async def _on_all(chosen: Sequence[Server], change: Callable[[Server], Awaitable[None]]) -> list[str]:
    done, problems = await _try_each(chosen, change)
    if problems:
        raise problems[0]
    return list(done)


async def _try_each(
    chosen: Sequence[Server], work: Callable[[Server], Awaitable[T]]
) -> tuple[dict[str, T], list[errors.InferenceError]]:
    async def attempt(server: Server) -> T | errors.InferenceError:
        try:
            return await work(server)
        except errors.InferenceError as error:
            return error

    results = dict(zip((server.url for server in chosen), await asyncio.gather(*map(attempt, chosen)), strict=True))
    answers = {url: result for url, result in results.items() if not isinstance(result, errors.InferenceError)}
    return answers, [result for result in results.values() if isinstance(result, errors.InferenceError)]
