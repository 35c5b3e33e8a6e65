"""Counting waits and tokens, and naming a request's model for the metrics."""

import asyncio
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from forebay.admission.sizes import RequestUsage, Sizer
from forebay.errors import InvalidModel
from forebay.protocol.routes import ROUTES
from forebay.queue.records import DEFAULT_TENANT, LONGEST_NAME, Grant, Lease, PermitRequest, Release, ServerSet
from forebay.servers.call import DEATHS_OF_A_SUSPECT, InferenceCall
from forebay.servers.pool import ServerPool
from forebay.servers.routing import Router
from forebay.telemetry.metrics import Metrics

NO_MODEL = "none"
"""For a user's task, as against the requests that it makes."""

_NOBODY = ""
"""The tenant of a canary. No job can have this name, so no cap can hold a canary back."""


class PermitMetrics:
    def __init__(self, metrics: Metrics | None, servers: Callable[[], ServerPool]) -> None:
        self._metrics = metrics
        self._servers = servers

    def count_lease(self, lease: Lease) -> None:
        """A job that comes back after a failed attempt has been counted."""
        if self._metrics and not (lease.need.is_always_met or lease.attempts):
            labels = model_labels(self._servers(), lease.need.kind, lease.need.name)
            self._metrics.count_wait(lease.lane, *labels, lease.waited_seconds, is_bypass=lease.is_bypass)

    def count_wait(self, lane: str, model: str, seconds: float, *, is_bypass: bool) -> None:
        if self._metrics:
            self._metrics.count_wait(
                lane, *model_labels(self._servers(), "permit", model), seconds, is_bypass=is_bypass
            )

    def count_tokens(self, tenant: str, tokens: tuple[int, int]) -> None:
        if self._metrics:
            self._metrics.count_tokens(tenant, tokens)


def model_labels(servers: ServerPool, kind: str, requested: str) -> tuple[str, str]:
    """The name that was asked for, and the model or adapter that it comes to. Safe to call from any thread."""
    if kind == "other":
        return kind, kind
    if kind not in ROUTES and kind != "permit":
        return NO_MODEL, NO_MODEL
    for route in [ROUTES[kind]] if kind in ROUTES else ROUTES.values():
        with suppress(InvalidModel):
            target = servers.place(route, requested).model or "unknown"
            return requested or servers.settings.model or target, target
    # Anyone can send any name.
    return "unknown", "unknown"


class PermitClient:
    """Belongs to one event loop. It only keeps the books; `on_news` calls whoever takes them to Redis."""

    is_contended = True

    def __init__(
        self, router: Router, sizer: Sizer, pool_of: Callable[[Sequence[str]], str], on_news: Callable[[], None]
    ) -> None:
        self.router = router
        self._sizer = sizer
        self._pool_of = pool_of
        self._on_news = on_news
        self._numbers = itertools.count(1)
        self._asked: dict[str, tuple[PermitRequest, asyncio.Future[Grant]]] = {}
        self.held: set[str] = set()
        self.to_ask: dict[str, PermitRequest] = {}
        self.to_release: list[Release] = []

    @property
    def waiting(self) -> int:
        """Those that were asked for, and that a claim has not granted."""
        return len(self._asked) - len(self.to_ask)

    def granted(self, grants: Mapping[str, Grant]) -> None:
        for name, grant in grants.items():
            # One that was given up meanwhile is on its way to be released.
            if (asked := self._asked.pop(name, None)) and not asked[1].done():
                self.held.add(name)
                asked[1].set_result(grant)

    def ask_again(self) -> None:
        """Joining drops every ask that Redis had."""
        self.to_ask = {name: ask for name, (ask, _) in self._asked.items()}

    def _prefer(self, servers: Sequence[str], call: InferenceCall | None) -> str | None:
        """The router counts the request at that server until it is told to release it."""
        # The queue knows every worker's requests, so it finds the least loaded server better than the router.
        is_routed = len(servers) > 1 and self.router.strategy != "least_loaded"
        return self.router.take(servers, call.body) if call and is_routed else None

    def _ask_for(self, servers: Sequence[str], preferred: str | None, call: InferenceCall | None) -> PermitRequest:
        ask = PermitRequest(
            f"ask{next(self._numbers)}", "critical", _NOBODY, ServerSet(tuple(servers), self._pool_of(servers))
        )
        if call:
            ask.lane, ask.tenant = "default", DEFAULT_TENANT
            ask.model = (call.model or "")[: LONGEST_NAME + 1]
            ask.size = self._sizer.measure(call.route, call.body) if call.route.needs_engine else None
            ask.is_suspect, ask.preferred = call.deaths >= DEATHS_OF_A_SUSPECT, preferred
        return ask

    async def _ask(self, ask: PermitRequest) -> Grant:
        grant: asyncio.Future[Grant] = asyncio.get_running_loop().create_future()
        self._asked[ask.permit] = (ask, grant)
        self.to_ask[ask.permit] = ask
        self._on_news()
        try:
            return await grant
        except BaseException:
            self._asked.pop(ask.permit, None)
            self.to_ask.pop(ask.permit, None)
            self._release(ask.permit)
            raise

    def _release(self, name: str, use: RequestUsage | None = None) -> None:
        self.held.discard(name)
        self.to_release.append(Release(name, use))
        self._on_news()
