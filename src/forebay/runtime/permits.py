"""The worker's gate: each request to a server holds a permit from the queue."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

from forebay.admission.sizes import Sizer, Use
from forebay.client.order import Order
from forebay.client.routing import Router
from forebay.client.suspects import DEATHS_OF_A_SUSPECT
from forebay.queue.records import DEFAULT_TENANT, LONGEST_NAME, Ask, Grant, Release, Way
from forebay.runtime.held import HeldJob, current_job
from forebay.runtime.meter import Meter
from forebay.runtime.slots import Slots

_NOBODY = ""
"""The tenant of a canary. No job can have this name, so no cap can hold a canary back."""


class Permits:
    """Belongs to the job loop. It only keeps the books; the dispatcher takes them to Redis."""

    is_contended = True

    def __init__(
        self,
        slots: Slots,
        router: Router,
        sizer: Sizer,
        meter: Meter,
        pool_of: Callable[[Sequence[str]], str],
        on_news: Callable[[], None],
    ) -> None:
        self.router = router
        self._slots = slots
        self._sizer = sizer
        self._meter = meter
        self._pool_of = pool_of
        self._on_news = on_news
        self._numbers = itertools.count(1)
        self._asked: dict[str, tuple[Ask, asyncio.Future[Grant]]] = {}
        self.held: set[str] = set()
        self.to_ask: dict[str, Ask] = {}
        self.to_release: list[Release] = []

    @property
    def waiting(self) -> int:
        """Those that were asked for, and that a claim has not granted."""
        return len(self._asked) - len(self.to_ask)

    @asynccontextmanager
    async def permit(self, servers: Sequence[str], order: Order | None) -> AsyncIterator[str]:
        # The queue knows every worker's requests, so it finds the least loaded server better than the router.
        is_routed = order and len(servers) > 1 and self.router.strategy != "least_loaded"
        preferred = self.router.take(servers, order.body) if order and is_routed else None
        name, job = None, current_job.get() if order else None
        if order and order.reader and not order.may_restart and job:
            job.add_stream(asyncio.current_task())
        try:
            name, server = await self._obtain(servers, preferred, order, job)
            yield server
        finally:
            use = order.use if order else None
            if order:
                order.use = None
            if use and use.tokens:
                self._meter.count_tokens(job.lease.tenant if job else DEFAULT_TENANT, use.tokens)
            if name:
                self._release(name, use)
            if preferred:
                self.router.release(preferred)

    def take_queued_seconds(self) -> float:
        job = current_job.get()
        if job is None:
            return 0
        seconds, job.lease.waited_seconds = job.lease.waited_seconds, 0
        return seconds

    def resting(self, *, for_outage: bool) -> AbstractAsyncContextManager[None]:
        job = current_job.get()
        return self._slots.rest(job, for_outage=for_outage) if job else nullcontext()

    def release_unused(self, job: HeldJob) -> None:
        if job.permit_at is not None:
            job.permit_at = None
            self._release(job.lease.token)

    def granted(self, grants: Mapping[str, Grant]) -> None:
        for name, grant in grants.items():
            # One that was given up meanwhile is on its way to be released.
            if (asked := self._asked.pop(name, None)) and not asked[1].done():
                self.held.add(name)
                asked[1].set_result(grant)

    def ask_again(self) -> None:
        """Joining drops every ask that Redis had."""
        self.to_ask = {name: ask for name, (ask, _) in self._asked.items()}

    async def _obtain(
        self, servers: Sequence[str], preferred: str | None, order: Order | None, job: HeldJob | None
    ) -> tuple[str, str]:
        if job and job.permit_at is not None and job.permit_at in ([preferred] if preferred else servers):
            server, job.permit_at = job.permit_at, None
            return job.lease.token, server
        ask = Ask(f"ask{next(self._numbers)}", "critical", _NOBODY, Way(tuple(servers), self._pool_of(servers)))
        if order:
            ask.lane, ask.tenant = (job.lease.lane, job.lease.tenant) if job else ("default", DEFAULT_TENANT)
            ask.model = (order.model or "")[: LONGEST_NAME + 1]
            ask.size = self._sizer.measure(order.route, order.body) if order.route.needs_engine else None
            ask.is_suspect, ask.preferred = order.deaths >= DEATHS_OF_A_SUSPECT, preferred
        if job:
            ask.is_a_tasks = job.lease.need.is_task
            self.release_unused(job)
        grant = await self._ask(ask)
        if ask.is_a_tasks:
            self._meter.count_wait(ask.lane, ask.model, grant.waited_seconds, is_bypass=grant.is_bypass)
        return ask.permit, grant.server

    async def _ask(self, ask: Ask) -> Grant:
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

    def _release(self, name: str, use: Use | None = None) -> None:
        self.held.discard(name)
        self.to_release.append(Release(name, use))
        self._on_news()
