"""All the servers together: which can take a request now, and one attempt at it."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Any

from forebay import errors
from forebay.client.canary import Target
from forebay.client.catalog import Placement, place
from forebay.client.gate import Gate
from forebay.client.http import Http
from forebay.client.notices import Notices
from forebay.client.retry import Setback
from forebay.client.server import Failure, Server
from forebay.protocol.requests import Body
from forebay.protocol.routes import Route
from forebay.settings import Settings

_WANTED_REFRESH_SECONDS = 2
_ROUTINE_REFRESH_SECONDS = 30

Memory = Callable[[Collection[str]], Awaitable[Collection[str]]]
"""Takes the models seen here, and returns those that anyone has seen."""


class NoServer(Setback):
    """Nothing was sent, because no server that offers the model is ready."""

    def __init__(self, error: errors.InferenceError) -> None:
        super().__init__(error, spends_attempt=False)


class Servers:
    """Belongs to one event loop."""

    def __init__(
        self,
        settings: Settings,
        gate: Gate,
        *,
        memory: Memory | None = None,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self.settings = settings
        self.gate = gate
        self._memory = memory
        self._on_change = on_change
        self._http = Http(settings.server_api_key.get_secret_value() if settings.server_api_key else None)
        self._servers = {url: Server(url, self._http, gate, settings, self._changed) for url in settings.servers}
        self._once_seen: set[str] = set()
        self._change = asyncio.Event()
        self._notices = Notices()
        self._is_wanted = False
        self._is_used = False

    @property
    def any_is_well(self) -> bool:
        return any(server.is_well for server in self._servers.values())

    def place(self, route: Route, requested: str | None) -> Placement:
        catalogs = {url: server.catalog for url, server in self._servers.items()}
        return place(route, requested, catalogs, self.settings, self._once_seen)

    def ready_for(self, route: Route, requested: str | None) -> Placement:
        """The model, and the servers that can take it at this moment. Raises InvalidModel if none ever will."""
        try:
            model, urls = self.place(route, requested)
        except errors.InvalidModel:
            # While no server is well, what they last offered is no ground to fail a job.
            if self.any_is_well:
                raise
            return Placement("", ())
        return Placement(model, tuple(url for url in urls if self._servers[url].is_ready))

    async def attempt(self, route: Route, body: Body) -> dict[str, Any]:
        """Send the request once. Raises a Setback if it may be sent again, or else its final error."""
        self._is_used = True
        model, urls = await self._place_or_wait(route, body.get("model"))
        content = _encode({**body, "model": model})
        async with self.gate.permit(urls) as url:
            server = self._servers[url]
            if not server.is_ready:
                raise NoServer(self._why_none_is_ready())
            try:
                return await server.post(Target(route, model), content)
            except Failure as caught:
                failure = caught
        raise await server.judge(failure)

    async def until_ready(self, route: Route, requested: str | None) -> None:
        with suppress(errors.InvalidModel):
            while not self.ready_for(route, requested).servers:
                self.want(route, requested)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_WANTED_REFRESH_SECONDS):
                        await self._change.wait()

    def want(self, route: Route, requested: str | None) -> None:
        """Something waits for a model that no ready server offers, so look for one."""
        self._is_wanted = True
        with suppress(errors.InvalidModel):
            model, urls = self.place(route, requested)
            if model and not urls and self.any_is_well:
                self._notices.warn(f"Jobs are waiting for the model {model!r}, which no server offers at the moment")

    async def refresh(self) -> list[errors.InferenceError]:
        """Ask each server what it offers, and return the problems. One with an open breaker is left to its probes."""
        servers = [server for server in self._servers.values() if server.breaker.is_closed]
        await asyncio.gather(*(server.refresh() for server in servers))
        if self._memory:
            self._once_seen.update(await self._memory(self._once_seen))
        return [server.problem for server in servers if server.problem]

    async def keep_fresh(self) -> None:
        """Follow the servers' models. An idle worker that knows all its servers sends them nothing."""
        while True:
            self._is_wanted = self._is_used = False
            await self.refresh()
            routine_at = time.monotonic() + _ROUTINE_REFRESH_SECONDS
            while True:
                await asyncio.sleep(_WANTED_REFRESH_SECONDS)
                is_unknown = any(server.catalog is None for server in self._servers.values())
                if is_unknown or self._is_wanted or (self._is_used and time.monotonic() >= routine_at):
                    break

    async def close(self) -> None:
        for server in self._servers.values():
            server.stop()
        await self._http.close()

    async def _place_or_wait(self, route: Route, requested: str | None) -> Placement:
        try:
            placement = self.ready_for(route, requested)
            is_stale = not placement.servers and all(server.catalog is None for server in self._servers.values())
        except errors.InvalidModel:
            # An adapter may have been loaded a moment ago, so a job fails only on a fresh answer.
            is_stale = True
        if is_stale:
            placement = await self._place_afresh(route, requested)
        if not placement.servers:
            raise NoServer(self._why_none_is_ready())
        return placement

    async def _place_afresh(self, route: Route, requested: str | None) -> Placement:
        epochs = {server: server.breaker.epoch for server in self._servers.values() if server.is_well}
        await self.refresh()
        for server, epoch in epochs.items():
            if server.problem:
                server.breaker.record(epoch, succeeded=False)
        if all(server.problem or not server.is_well for server in self._servers.values()):
            return Placement("", ())
        return self.ready_for(route, requested)

    def _why_none_is_ready(self) -> errors.InferenceError:
        servers = self._servers.values()
        if any(not server.breaker.is_closed for server in servers):
            return errors.CircuitOpen("Every server that offers the model is unhealthy")
        if any(server.is_well and not server.is_ready for server in servers):
            return errors.ServerOverloaded("Every server that offers the model has asked for a pause")
        problems = (server.problem for server in servers if server.problem)
        return next(problems, errors.InvalidModel("No server offers the model at the moment"))

    def _changed(self) -> None:
        for server in self._servers.values():
            self._once_seen.update((server.catalog and server.catalog.models) or ())
        self._change.set()
        self._change = asyncio.Event()
        self._on_change()


def _encode(body: Body) -> bytes:
    try:
        return json.dumps(body, allow_nan=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise errors.InvalidParameters(f"The request is not JSON: {error}") from None
