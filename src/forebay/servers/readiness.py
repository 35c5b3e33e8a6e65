"""Which servers can take a request at this moment, and why none can."""

from collections.abc import Iterable
from contextlib import suppress

from forebay import errors
from forebay.protocol.routes import Route
from forebay.servers.call import InferenceCall, RetryableFailure
from forebay.servers.discovery import Placement, place
from forebay.servers.health.canary import Target
from forebay.servers.health.outliers import Outliers
from forebay.servers.http import unreachable
from forebay.servers.registry import ServerRegistry
from forebay.servers.server import Server
from forebay.settings import FLEET_PREFIX, Settings

_LOOK_AGAIN_SECONDS = 5


def ignored_constraint(url: str) -> errors.InvalidParameters:
    return errors.InvalidParameters(
        f"The server at {url} ignores structured_outputs, so its answer would not be held to the constraint. "
        "Give a JSON Schema as response_format, or use vLLM."
    )


class NoServer(RetryableFailure):
    """Nothing was sent, because no server that offers the model is ready."""

    def __init__(self, error: errors.InferenceError, retry_after: float = 0) -> None:
        super().__init__(error, spends_attempt=False, retry_after=retry_after)


class Readiness:
    """Says which servers are ready, from what is already known. It sends them nothing."""

    def __init__(self, settings: Settings, registry: ServerRegistry, outliers: Outliers, *, is_direct: bool) -> None:
        self.settings = settings
        self.registry = registry
        self.outliers = outliers
        self.is_direct = is_direct
        self._last_defaults: dict[Route, str] = {}
        self._once_seen: set[str] = set()

    @property
    def all(self) -> list[Server]:
        """All the servers. Any thread may read this."""
        return list(self.registry.by_url.values())

    @property
    def any_is_healthy(self) -> bool:
        return any(server.is_healthy for server in self.registry.by_url.values())

    def place(self, route: Route, requested: str | None) -> Placement:
        catalogs = {url: server.catalog for url, server in self.registry.by_url.items()}
        catalogs |= dict.fromkeys(self.registry.addresses.empty_names)
        if (
            not requested
            and route in self.registry.removed_routes
            and not any(catalog and route in catalog.routes for catalog in catalogs.values())
        ):
            return Placement("", ())
        is_any_away = any(server.problem or not server.is_healthy for server in self.registry.by_url.values())
        try:
            return place(route, requested, catalogs, self.settings, self._once_seen, is_any_away=is_any_away)
        except errors.AmbiguousModel:
            if route not in self._last_defaults:
                raise
        # There was one model, so the servers are changing to another, one by one. Keep to it while it is offered.
        staying = {server.url: server.catalog for server in self.all if not server.is_draining} or catalogs
        last = self._last_defaults[route]
        is_served = any(catalog and catalog.offers(last) for catalog in staying.values())
        return place(route, last if is_served else None, staying, self.settings, self._once_seen)

    def ready_for(self, route: Route, requested: str | None) -> Placement:
        """Return the model, and the servers that can take it now. It raises InvalidModel if none ever will."""
        try:
            model, urls = self.place(route, requested)
        except errors.InvalidModel:
            # While no server is well, what they last offered is no ground to fail a job.
            if self.any_is_healthy:
                raise
            return Placement("", ())
        target = Target(route, model)
        ready = [server for url in urls if (server := self.registry.by_url[url]).is_ready]
        ejected = self.outliers.ejected(target)
        if best := tuple(server.url for server in ready if not (server.progress.is_stalled or server in ejected)):
            return Placement(model, best)
        # A caller that cannot wait in a queue may as well wait at a server that could yet move on.
        ready = [server for server in ready if self.is_direct or not server.progress.is_hung]
        return Placement(
            model,
            tuple(server.url for server in ready if server not in ejected or self.outliers.is_due(server, target)),
        )

    def problem_of(self, server: Server) -> str | None:
        """Say why a server is being kept from work, other than by its breaker. Any thread may call this."""
        if server.problem:
            return str(server.problem)
        if server.progress.is_hung:
            return "It has requests, and its counters stand still"
        return self.outliers.problem_of(server)

    def pool_of(self, urls: Iterable[str]) -> str:
        """Return a name for this kind of server, which is the same for all its models and adapters."""
        catalogs = (server.catalog for url in urls if (server := self.registry.by_url.get(url)))
        return min((catalog.first_base for catalog in catalogs if catalog), default="")

    def candidates(self, call: InferenceCall) -> tuple[str, ...]:
        """Return the ready servers at which the request has not failed, or else all that are ready."""
        with suppress(errors.InvalidModel):
            urls = self.ready_for(call.route, call.model).servers
            verifiers = tuple(url for url in urls if url in call.verifiers)
            return verifiers or tuple(url for url in urls if url not in call.failed_at) or urls
        return ()

    def has_another_for(self, call: InferenceCall) -> bool:
        return any(url in call.verifiers or url not in call.failed_at for url in self.candidates(call))

    def offering(self, route: Route, requested: str | None) -> list[Server]:
        with suppress(errors.InvalidModel):
            return [self.registry.by_url[url] for url in self.place(route, requested).servers]
        return []

    def _can_move(self, call: InferenceCall, leaving: str) -> bool:
        with suppress(errors.InvalidModel):
            urls = self.ready_for(call.route, call.model).servers
            return any(url != leaving and not self.registry.by_url[url].progress.is_stalled for url in urls)
        return False

    def _has_lost_its_place(self, server: Server, target: Target, call: InferenceCall) -> bool:
        """Return whether the server stalled, or was taken out, while the request waited for its permit."""
        if server in self.outliers.ejected(target):
            return True
        return server.progress.is_stalled and server.url not in self.candidates(call)

    def _obeying_constraints(self, call: InferenceCall, urls: tuple[str, ...]) -> tuple[str, ...]:
        """Leave out the servers that would answer as if the request had no constraint."""
        offering = self.offering(call.route, call.model)
        able = {server.url for server in offering if not server.ignores_constraints.get(call.route)}
        if not able:
            raise ignored_constraint(urls[0])
        call.failed_at.update(url for url in urls if url not in able)
        ready = self.ready_for(call.route, call.model).servers
        if found := tuple(filter(able.__contains__, urls)) or tuple(filter(able.__contains__, ready)):
            return found
        raise NoServer(
            errors.ServerUnreachable("No server that obeys structured_outputs is ready"), _LOOK_AGAIN_SECONDS
        )

    def _no_server(self, route: Route, requested: str | None) -> NoServer:
        """Return the reason why none of the servers that offer the model is ready."""
        offering = self.offering(route, requested)
        servers = [server for server in offering or self.all if not server.is_draining]
        if pauses := [server.pause_seconds for server in servers if server.is_healthy and not server.is_ready]:
            error = errors.ServerOverloaded("Every server that offers the model has asked for a pause")
            return NoServer(error, min(pauses) if self.is_direct else 0)
        is_kept_out = any(self.problem_of(server) and not server.problem for server in offering)
        if is_kept_out or any(not server.breaker.is_closed for server in servers):
            return NoServer(errors.CircuitOpen("Every server that offers the model is unhealthy"))
        if not (servers or self.registry.addresses.empty_names):
            return NoServer(errors.ServerUnreachable("Every server that offers the model has been drained or removed"))
        unoffered = errors.InvalidModel("No server offers the model at the moment")
        return NoServer(next(iter(self._problems(servers)), unoffered))

    def _problems(self, servers: Iterable[Server]) -> list[errors.InferenceError]:
        nameless = (
            unreachable(entry, "no endpoint has a ready server")
            if entry.startswith(FLEET_PREFIX)
            else unreachable(entry, "the name has no address", errors.DnsResolutionFailed)
            for entry in self.registry.addresses.empty_names
        )
        return [*(server.problem for server in servers if server.problem), *nameless]
