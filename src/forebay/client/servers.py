"""All the servers together: which can take a request now, and one attempt at it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from typing import Any

from forebay import errors
from forebay.client.addresses import Addresses
from forebay.client.canary import Target
from forebay.client.catalog import Placement, place
from forebay.client.gate import Gate, OpenGate
from forebay.client.http import Http, unreachable
from forebay.client.notices import Notices
from forebay.client.retry import Setback
from forebay.client.server import Failure, Server, Surroundings
from forebay.client.suspects import DEATHS_OF_A_KILLER, DEATHS_OF_A_SUSPECT
from forebay.protocol.requests import Body
from forebay.protocol.routes import Route
from forebay.settings import Settings
from forebay.telemetry.metrics import Metrics

logger = logging.getLogger(__name__)

_LOAD_SECONDS = 5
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
        metrics: Metrics | None = None,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self.settings = settings
        self.gate = gate
        self._memory = memory
        self._on_change = on_change
        self._http = Http(settings.server_api_key.get_secret_value() if settings.server_api_key else None)
        self._metrics = metrics
        self._surroundings = Surroundings(
            settings, self._http, gate, metrics, self._changed, self._until_probe_is_wanted
        )
        self._addresses = Addresses(settings.servers)
        self._servers = {url: Server(url, self._surroundings) for url in self._addresses.urls}
        self._retired: list[Server] = []
        self._demand = asyncio.Event()
        self._once_seen: set[str] = set()
        self._change = asyncio.Event()
        self._notices = Notices()
        self._is_wanted = False
        self._is_used = False

    @property
    def all(self) -> list[Server]:
        """Safe to read from any thread, since the set is replaced and never changed."""
        return list(self._servers.values())

    @property
    def any_is_well(self) -> bool:
        return any(server.is_well for server in self._servers.values())

    def place(self, route: Route, requested: str | None) -> Placement:
        catalogs = {url: server.catalog for url, server in self._servers.items()}
        catalogs |= dict.fromkeys(self._addresses.empty_names)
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

    async def attempt(self, route: Route, body: Body, deaths: int = 0) -> dict[str, Any]:
        """Send the request once. Raises a Setback if it may be sent again, or else its final error.

        `deaths` are those that already count against the request.
        """
        self._is_used = True
        self._demand.set()
        model, urls = await self._place_or_wait(route, body.get("model"))
        queued_since = time.monotonic() - self.gate.take_queued_seconds()
        async with self.gate.permit(urls, for_suspect=deaths >= DEATHS_OF_A_SUSPECT) as url:
            server = self._servers.get(url)
            if server is None or not server.is_ready:
                raise NoServer(self._why_none_is_ready())
            if deaths:
                await server.vouch()
            try:
                return await server.post(Target(route, model), body, time.monotonic() - queued_since)
            except Failure as caught:
                failure = caught
        verdict = await server.judge(failure)
        if isinstance(verdict, Setback) and verdict.server_died and deaths + 1 >= DEATHS_OF_A_KILLER:
            raise errors.KilledServer(
                f"Servers kept dying under this request, also when it was the only suspect. The last was {url}."
            )
        if self._metrics and isinstance(verdict, Setback):
            self._metrics.count_retry(attempt_spent=verdict.spends_attempt)
        raise verdict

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
        self._demand.set()
        with suppress(errors.InvalidModel):
            model, urls = self.place(route, requested)
            if model and not urls and self.any_is_well:
                self._notices.warn(f"Jobs are waiting for the model {model!r}, which no server offers at the moment")

    def want_room(self) -> None:
        """Something waits because the servers are full, so a new one is worth a look."""
        self._is_used = True

    async def refresh(self) -> list[errors.InferenceError]:
        """Ask each server what it offers, and return the problems. One with an open breaker is left to its probes."""
        await self._follow_addresses()
        servers = [server for server in self._servers.values() if server.breaker.is_closed]
        await asyncio.gather(*(server.refresh() for server in servers))
        if self._memory:
            self._once_seen.update(await self._memory(self._once_seen))
        return self._problems(servers)

    async def keep_fresh(self) -> None:
        """Follow the servers and their models. An idle worker that knows all its servers sends them nothing."""
        routine_at = 0.0
        is_eager = not self.settings.probe_on_demand
        while True:
            await self._follow_addresses()
            is_unknown = any(server.catalog is None for server in self._servers.values())
            is_due = self._is_used and (is_unknown or time.monotonic() >= routine_at)
            if self._is_wanted or is_due or (is_unknown and is_eager):
                is_wanted, self._is_wanted, self._is_used = self._is_wanted, False, False
                problems = await self.refresh()
                for problem in problems if is_wanted else ():
                    self._notices.warn(f"Jobs are waiting. {problem}")
                routine_at = time.monotonic() + _ROUTINE_REFRESH_SECONDS
            await asyncio.sleep(_WANTED_REFRESH_SECONDS)

    async def keep_reading_load(self) -> None:
        while True:
            await asyncio.sleep(_LOAD_SECONDS)
            await asyncio.gather(*(server.read_load() for server in self.all))

    async def close(self) -> None:
        for server in (*self.all, *self._retired):
            server.stop()
        await self._http.close()

    async def _follow_addresses(self) -> None:
        await self._addresses.look_up()
        urls = self._addresses.urls
        for server in self.all:
            if server.url not in urls:
                logger.info("Inference server at %s has left", server.url)
                server.retire()
                self._retired.append(server)
        if list(self._servers) != urls:
            self._servers = {url: self._servers.get(url) or Server(url, self._surroundings) for url in urls}
            self._changed()
        for server in [server for server in self._retired if not server.open_requests]:
            self._retired.remove(server)
            if self._metrics and server.url not in urls:
                self._metrics.forget_server(server.url)

    async def _until_probe_is_wanted(self) -> None:
        if self.settings.probe_on_demand:
            self._demand.clear()
            await self._demand.wait()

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
            if server.problem and not server.is_retired:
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
        return next(iter(self._problems(servers)), errors.InvalidModel("No server offers the model at the moment"))

    def _problems(self, servers: Iterable[Server]) -> list[errors.InferenceError]:
        nameless = (unreachable(entry, "the name has no address") for entry in self._addresses.empty_names)
        return [*(server.problem for server in servers if server.problem), *nameless]

    def _changed(self) -> None:
        for server in self._servers.values():
            self._once_seen.update((server.catalog and server.catalog.models) or ())
        self._change.set()
        self._change = asyncio.Event()
        self._on_change()


async def survey(settings: Settings) -> tuple[Servers, list[errors.InferenceError]]:
    """Ask the servers once what they offer. They come back closed, with their problems: to read, not to send to."""
    servers = Servers(settings, OpenGate())
    try:
        return servers, await servers.refresh()
    finally:
        await servers.close()
