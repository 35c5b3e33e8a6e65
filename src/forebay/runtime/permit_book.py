"""The permits that one worker or gateway holds, has asked for, and has yet to tell Redis about."""

import asyncio
import itertools
from collections.abc import Callable, Mapping, Sequence

from forebay.admission.sizes import RequestUsage, Sizer
from forebay.client.order import InferenceCall
from forebay.client.routing import Router
from forebay.client.suspects import DEATHS_OF_A_SUSPECT
from forebay.queue.records import DEFAULT_TENANT, LONGEST_NAME, Grant, PermitRequest, Release, ServerSet

_NOBODY = ""
"""The tenant of a canary. No job can have this name, so no cap can hold a canary back."""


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
