"""All the servers together: which can take a request now, and one attempt at it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable
from contextlib import suppress
from contextvars import Context
from typing import Any, TypeVar

from forebay import errors
from forebay.client.canary import Target
from forebay.client.catalog import Placement, place
from forebay.client.gate import Gate
from forebay.client.http import unreachable
from forebay.client.limits import LimitedGate
from forebay.client.members import Members
from forebay.client.notices import Notices
from forebay.client.order import Order
from forebay.client.retry import Setback
from forebay.client.server import Failure, Server, Surroundings
from forebay.client.suspects import DEATHS_OF_A_KILLER
from forebay.protocol.routes import Route
from forebay.settings import FLEET_PREFIX, Settings
from forebay.telemetry.metrics import RequestMetrics

T = TypeVar("T")

_LOAD_SECONDS = 5
_WANTED_REFRESH_SECONDS = 2
_ROUTINE_REFRESH_SECONDS = 30
_VERDICT_SECONDS = 0.1
"""How long a request that need not wait for its verdict does so all the same, since most come at once."""
_STRAGGLER_SECONDS = 0.5
"""How long a direct call waits for the last servers to say what they offer, when another could take it."""

Memory = Callable[[Collection[str]], Awaitable[Collection[str]]]
"""Takes the models seen here, and returns those that anyone has seen."""


class NoServer(Setback):
    """Nothing was sent, because no server that offers the model is ready."""

    def __init__(self, error: errors.InferenceError, retry_after: float = 0) -> None:
        super().__init__(error, spends_attempt=False, retry_after=retry_after)


class Servers:
    """Belongs to one event loop."""

    def __init__(
        self,
        settings: Settings,
        gate: Gate,
        *,
        is_direct: bool = False,
        memory: Memory | None = None,
        metrics: RequestMetrics | None = None,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        """`is_direct` says that there is no queue: someone waits for each request, and it cannot be put back."""
        self.is_direct = is_direct
        self.is_closed = False
        self.settings = settings
        self.gate = gate
        self._memory = memory
        self._on_change = on_change
        self._metrics = metrics
        self.members = Members(Surroundings(settings, gate, metrics, self._changed, self._until_probe_is_wanted))
        self._chores: set[asyncio.Task[Any]] = set()
        self._last_defaults: dict[Route, str] = {}
        self._demand = asyncio.Event()
        self._once_seen: set[str] = set()
        self._change = asyncio.Event()
        self.notices = Notices()
        self._is_wanted = False
        self._is_used = False

    @property
    def all(self) -> list[Server]:
        """For any thread."""
        return list(self.members.by_url.values())

    @property
    def any_is_well(self) -> bool:
        return any(server.is_well for server in self.members.by_url.values())

    def place(self, route: Route, requested: str | None) -> Placement:
        catalogs = {url: server.catalog for url, server in self.members.by_url.items()}
        catalogs |= dict.fromkeys(self.members.addresses.empty_names)
        try:
            return place(route, requested, catalogs, self.settings, self._once_seen)
        except errors.AmbiguousModel:
            if route not in self._last_defaults:
                raise
        # There was one model, so the servers are changing to another, one by one. Keep to it while it is offered.
        staying = {server.url: server.catalog for server in self.all if not server.is_draining} or catalogs
        last = self._last_defaults[route]
        is_served = any(catalog and catalog.offers(last) for catalog in staying.values())
        return place(route, last if is_served else None, staying, self.settings, self._once_seen)

    def ready_for(self, route: Route, requested: str | None) -> Placement:
        """The model, and the servers that can take it at this moment. Raises InvalidModel if none ever will."""
        try:
            model, urls = self.place(route, requested)
        except errors.InvalidModel:
            # While no server is well, what they last offered is no ground to fail a job.
            if self.any_is_well:
                raise
            return Placement("", ())
        return Placement(model, tuple(url for url in urls if self.members.by_url[url].is_ready))

    def pool_of(self, urls: Iterable[str]) -> str:
        """A name for what these servers are, which the requests for their models and adapters have in common."""
        catalogs = (server.catalog for url in urls if (server := self.members.by_url.get(url)))
        return min((catalog.first_base for catalog in catalogs if catalog), default="")

    def candidates(self, order: Order) -> tuple[str, ...]:
        """The ready servers at which the request has not failed, or else all that are ready."""
        with suppress(errors.InvalidModel):
            urls = self.ready_for(order.route, order.model).servers
            return tuple(url for url in urls if url not in order.failed_at) or urls
        return ()

    def has_another_for(self, order: Order) -> bool:
        return not order.failed_at.issuperset(self.candidates(order))

    async def until_another_for(self, order: Order) -> None:
        while not self.has_another_for(order):
            await self._change.wait()

    async def attempt(self, order: Order) -> dict[str, Any]:
        """Send the request once. Raises a Setback if it may be sent again, or else its final error."""
        self._is_used = True
        self._demand.set()
        model, urls = await self.find(order.route, order.model)
        if order.failed_at:
            urls = self.candidates(order)
        if self.is_direct and not order.model:
            self._last_defaults[order.route] = model
        queued_since = time.monotonic() - self.gate.take_queued_seconds()
        async with self.gate.permit(urls, order) as url:
            server = self.members.by_url.get(url)
            if server is None or not server.is_ready:
                raise self._no_server(order.route, order.model)
            if order.deaths:
                await server.vouch()
            try:
                return await server.post(Target(order.route, model), order, time.monotonic() - queued_since)
            except Failure as caught:
                failure = caught
        order.failed_at.add(url)
        verdict = await self._judge(server, failure, order)
        if server.catalog and not server.catalog.offers(model):
            # It has changed its model, and a request that names none may fit the new one.
            order.failed_at.discard(url)
        if isinstance(verdict, Setback) and verdict.server_died and order.deaths + 1 >= DEATHS_OF_A_KILLER:
            raise errors.KilledServer(
                f"Servers kept dying under this request, also when it was the only suspect. The last was {url}."
            )
        if self._metrics and isinstance(verdict, Setback):
            self._metrics.count_retry(attempt_spent=verdict.spends_attempt)
        raise verdict

    async def until_ready(self, order: Order) -> None:
        with suppress(errors.InvalidModel):
            while not self.ready_for(order.route, order.model).servers:
                self.want(order.route, order.model)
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
                self.notices.warn(f"Jobs are waiting for the model {model!r}, which no server offers at the moment")

    def want_room(self) -> None:
        """Something waits because the servers are full, so a new one is worth a look."""
        self._is_used = True

    async def refresh(self) -> list[errors.InferenceError]:
        """Ask each server what it offers, and return the problems. One with an open breaker is left to its probes."""
        await self.members.follow_addresses()
        servers = [server for server in self.members.by_url.values() if server.breaker.is_closed]
        await asyncio.gather(*(server.refresh() for server in servers))
        if self._memory:
            self._once_seen.update(await self._memory(self._once_seen))
        return self._problems(servers)

    async def keep_fresh(self) -> None:
        """Follow the servers and their models. An idle worker that knows all its servers sends them nothing."""
        routine_at = 0.0
        is_eager = not (self.settings.probe_on_demand or self.is_direct)
        while True:
            await self.members.follow_addresses()
            is_unknown = any(server.catalog is None for server in self.members.by_url.values())
            is_due = self._is_used and (is_unknown or time.monotonic() >= routine_at)
            if self._is_wanted or is_due or (is_unknown and is_eager):
                is_wanted, self._is_wanted, self._is_used = self._is_wanted, False, False
                problems = await self.refresh()
                for problem in problems if is_wanted else ():
                    self.notices.warn(f"Jobs are waiting. {problem}")
                routine_at = time.monotonic() + _ROUTINE_REFRESH_SECONDS
            await asyncio.sleep(_WANTED_REFRESH_SECONDS)

    async def keep_reading_load(self) -> None:
        while True:
            await asyncio.sleep(_LOAD_SECONDS)
            await asyncio.gather(*(server.read_load() for server in self.all))

    async def close(self) -> None:
        self.is_closed = True
        for chore in self._chores:
            chore.cancel()
        await asyncio.gather(*self._chores, return_exceptions=True)
        await self.members.close()

    def in_background(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """It runs until it ends or the servers are closed."""
        chore = asyncio.create_task(work, context=Context())
        self._chores.add(chore)
        chore.add_done_callback(self._chores.discard)
        return chore

    async def _judge(self, server: Server, failure: Failure, order: Order) -> Exception:
        """A canary can queue for minutes. A request that cannot be sent again, or can go elsewhere, does not wait."""
        has_way_out = order.is_past_retrying or (self.is_direct and self.has_another_for(order))
        if not (has_way_out and failure.error.retryable):
            return await server.judge(failure)
        judging = self.in_background(server.judge(failure))
        await asyncio.wait([judging], timeout=_VERDICT_SECONDS)
        return judging.result() if judging.done() else Setback(failure.error, spends_attempt=False)

    async def _until_probe_is_wanted(self) -> None:
        if self.settings.probe_on_demand:
            self._demand.clear()
            await self._demand.wait()

    async def find(self, route: Route, requested: str | None) -> Placement:
        """Like `ready_for`, but it asks the servers if what is known may be stale, and raises NoServer for none."""
        try:
            placement = self.ready_for(route, requested)
            is_stale = not placement.servers and all(server.catalog is None for server in self.members.by_url.values())
            if self.is_direct and not placement.servers:
                # Nothing else would look for a model that has gone, before the call fails for it.
                is_stale = is_stale or (self.any_is_well and not self.place(route, requested).servers)
        except errors.InvalidModel:
            # An adapter may have been loaded a moment ago, so a job fails only on a fresh answer.
            is_stale = True
        if is_stale:
            placement = await self._place_afresh(route, requested)
        if not placement.servers:
            raise self._no_server(route, requested)
        return placement

    async def _place_afresh(self, route: Route, requested: str | None) -> Placement:
        epochs = {server: server.breaker.epoch for server in self.members.by_url.values() if server.is_well}
        await (self._refresh_enough(route, requested) if self.is_direct else self.refresh())
        for server, epoch in epochs.items():
            if server.problem and not server.is_retired:
                server.breaker.record(epoch, succeeded=False)
        if all(server.problem or not server.is_well for server in self.members.by_url.values()):
            return Placement("", ())
        return self.ready_for(route, requested)

    async def _refresh_enough(self, route: Route, requested: str | None) -> None:
        refreshing = self.in_background(self.refresh())
        while not (await asyncio.wait([refreshing], timeout=_STRAGGLER_SECONDS))[0]:
            with suppress(errors.InvalidModel):
                if self.ready_for(route, requested).servers:
                    return

    def _no_server(self, route: Route, requested: str | None) -> NoServer:
        """Why none is ready, by those that offer the model, or by all if none is known to."""
        offering: list[Server] = []
        with suppress(errors.InvalidModel):
            offering = [self.members.by_url[url] for url in self.place(route, requested).servers]
        servers = [server for server in offering or self.all if not server.is_draining]
        if pauses := [server.pause_seconds for server in servers if server.is_well and not server.is_ready]:
            error = errors.ServerOverloaded("Every server that offers the model has asked for a pause")
            return NoServer(error, min(pauses) if self.is_direct else 0)
        if any(not server.breaker.is_closed for server in servers):
            return NoServer(errors.CircuitOpen("Every server that offers the model is unhealthy"))
        if not (servers or self.members.addresses.empty_names):
            return NoServer(errors.ServerUnreachable("Every server that offers the model has been drained or removed"))
        unoffered = errors.InvalidModel("No server offers the model at the moment")
        return NoServer(next(iter(self._problems(servers)), unoffered))

    def _problems(self, servers: Iterable[Server]) -> list[errors.InferenceError]:
        nameless = (
            unreachable(entry, "no endpoint has a ready server")
            if entry.startswith(FLEET_PREFIX)
            else unreachable(entry, "the name has no address", errors.DnsResolutionFailed)
            for entry in self.members.addresses.empty_names
        )
        return [*(server.problem for server in servers if server.problem), *nameless]

    def _changed(self) -> None:
        for server in self.members.by_url.values():
            self._once_seen.update((server.catalog and server.catalog.models) or ())
        self._change.set()
        self._change = asyncio.Event()
        self._on_change()


async def survey(settings: Settings) -> tuple[Servers, list[errors.InferenceError]]:
    """Ask the servers once what they offer. They come back closed, with their problems: to read, not to send to."""
    servers = Servers(settings, LimitedGate(settings))
    try:
        return servers, await servers.refresh()
    finally:
        await servers.close()
