"""The permits that a worker or a gateway has asked for, holds, and has yet to return to Redis."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from typing import NamedTuple

from forebay.admission.sizes import RequestUsage
from forebay.errors import InvalidModel
from forebay.messages.parse import EnqueueSettings
from forebay.protocol.routes import ROUTES
from forebay.queue.records import DEFAULT_TENANT, LONGEST_NAME, Grant, PermitRequest, Release, ServerSet
from forebay.servers.call import DEATHS_OF_A_SUSPECT, InferenceCall
from forebay.servers.pool import ServerPool
from forebay.servers.routing import Router
from forebay.session.news import News
from forebay.settings import Settings
from forebay.telemetry.metrics import Metrics

_NO_MODEL = "none"
"""The metrics' label for a user's task, which has no model, though the requests that it makes have."""
_NOBODY = ""
"""The tenant of a canary. No job can have this name, so no tenant's cap can hold a canary back."""


class Permit(NamedTuple):
    name: str
    server: str
    tenant: str


class PermitClient(ABC):
    """The gate of a process that has a queue: each request to a server holds a permit from Redis.

    It only keeps lists, which its `Session` takes to Redis. A subclass says for whom a permit is asked.
    """

    servers: ServerPool
    is_contended = True

    def __init__(self, settings: Settings, metrics: Metrics | None) -> None:
        self.router = Router(settings.routing)
        self.metrics = metrics
        self.has_news = News()
        self.held: set[str] = set()
        self.to_ask: dict[str, PermitRequest] = {}
        self.to_release: list[Release] = []
        self._sizer = EnqueueSettings.of(settings).sizer
        self._numbers = itertools.count(1)
        self._asked: dict[str, tuple[PermitRequest, asyncio.Future[Grant]]] = {}

    @asynccontextmanager
    async def permit(self, servers: Sequence[str], call: InferenceCall | None) -> AsyncIterator[str]:
        # The queue knows every worker's requests, so only the strategies that take turns are left to the router.
        is_routed = len(servers) > 1 and self.router.strategy in ("round_robin", "weighted")
        preferred = self.router.take(servers, call.body) if call and is_routed else None
        try:
            permit = await self._obtain(servers, preferred, call)
            try:
                yield permit.server
            finally:
                usage = self._take_usage(call) if call else None
                self._release(permit.name, usage)
                if self.metrics and usage and usage.tokens:
                    # Someone may be waiting for the reply, so that goes out first.
                    asyncio.get_running_loop().call_soon(
                        self.metrics.count_tokens, permit.tenant, *usage.tokens, usage.cached_tokens
                    )
        finally:
            if preferred:
                self.router.release(preferred)

    @property
    @abstractmethod
    def is_caller_urgent(self) -> bool: ...

    def take_queued_seconds(self) -> float:
        return 0

    def slot_released(self, *, for_outage: bool) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    @property
    def waiting(self) -> int:
        """How many requests for a permit are in Redis and have not been granted."""
        return len(self._asked) - len(self.to_ask)

    def granted(self, grants: Mapping[str, Grant]) -> None:
        for name, grant in grants.items():
            # One that was given up meanwhile is already on the list to be released.
            if (asked := self._asked.pop(name, None)) and not asked[1].done():
                self.held.add(name)
                asked[1].set_result(grant)

    def ask_again(self) -> None:
        """List every open request for a permit to be sent again, since joining drops those that Redis had."""
        self.to_ask = {name: ask for name, (ask, _) in self._asked.items()}

    def count_wait(self, lane: str, kind: str, model: str, seconds: float, *, is_bypass: bool) -> None:
        if self.metrics:
            self.metrics.count_wait(lane, *model_labels(self.servers, kind, model), seconds, is_bypass=is_bypass)

    @abstractmethod
    async def _obtain(self, servers: Sequence[str], preferred: str | None, call: InferenceCall | None) -> Permit: ...

    def _request_for(self, servers: Sequence[str], preferred: str | None, call: InferenceCall | None) -> PermitRequest:
        server_set = ServerSet(tuple(servers), self.servers.pool_of(servers))
        ask = PermitRequest(f"ask{next(self._numbers)}", "critical", _NOBODY, server_set)
        if call:
            ask.lane, ask.tenant = "default", DEFAULT_TENANT
            ask.model = (call.model or "")[: LONGEST_NAME + 1]
            ask.size = self._sizer.measure(call.route, call.body) if call.route.needs_engine else None
            ask.is_suspect, ask.preferred = call.deaths >= DEATHS_OF_A_SUSPECT, preferred
        return ask

    async def _ask(self, ask: PermitRequest, *, counts_wait: bool) -> Permit:
        """Wait until Redis grants the request."""
        granted: asyncio.Future[Grant] = asyncio.get_running_loop().create_future()
        self._asked[ask.permit] = (ask, granted)
        self.to_ask[ask.permit] = ask
        self.has_news.set()
        try:
            grant = await granted
        except BaseException:
            self._asked.pop(ask.permit, None)
            self.to_ask.pop(ask.permit, None)
            self._release(ask.permit)
            raise
        if counts_wait:
            self.count_wait(ask.lane, "permit", ask.model, grant.waited_seconds, is_bypass=grant.is_bypass)
        return Permit(ask.permit, grant.server, ask.tenant)

    def _charges_for_chunks(self, usage: RequestUsage) -> bool:
        """Return whether the tenant pays for the chunks of a stream that ended without its usage."""
        return True

    def _take_usage(self, call: InferenceCall) -> RequestUsage | None:
        usage, call.use = call.use, None
        if usage is None or usage.tokens:
            return usage
        # Only a stream's last chunk has the usage, and hanging up just before it must not make an answer free. Nor
        # must a server that gives none.
        if usage.seconds is not None or (call.chunks and self._charges_for_chunks(usage)):
            prompt = self._sizer.prompt_size(call.route, call.body)[0]
            return usage._replace(tokens=(prompt, usage.estimated_output or call.chunks))
        return usage

    def _release(self, name: str, usage: RequestUsage | None = None) -> None:
        self.held.discard(name)
        self.to_release.append(Release(name, usage))
        self.has_news.set_after_work((usage and usage.seconds) or 0)


def model_labels(servers: ServerPool, kind: str, requested: str) -> tuple[str, str]:
    """Return the metrics' labels for the name that was asked for, and for the model or adapter that serves it."""
    if kind == "other":
        return kind, kind
    if kind not in ROUTES and kind != "permit":
        return _NO_MODEL, _NO_MODEL
    for route in [ROUTES[kind]] if kind in ROUTES else ROUTES.values():
        with suppress(InvalidModel):
            target = servers.place(route, requested).model or "unknown"
            return requested or servers.settings.model or target, target
    # Anyone can send any name, and each would make a series.
    return "unknown", "unknown"
