"""The worker's gate: each request to a server holds a permit from the queue."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

from forebay.client.order import Order
from forebay.client.routing import Router
from forebay.client.suspects import DEATHS_OF_A_SUSPECT
from forebay.queue.records import DEFAULT_TENANT, Ask
from forebay.runtime.held import HeldJob, current_job
from forebay.runtime.slots import Slots


class Permits:
    """Belongs to the job loop. It only keeps the books; the dispatcher takes them to Redis."""

    def __init__(self, slots: Slots, router: Router, on_news: Callable[[], None], *, has_cap: bool) -> None:
        self.is_contended = has_cap
        self.router = router
        self._slots = slots
        self._on_news = on_news
        self._numbers = itertools.count(1)
        self._asked: dict[str, tuple[Ask, asyncio.Future[str]]] = {}
        self.held: set[str] = set()
        self.to_ask: dict[str, Ask] = {}
        self.to_release: list[str] = []

    @asynccontextmanager
    async def permit(self, servers: Sequence[str], order: Order | None) -> AsyncIterator[str]:
        # The queue knows every worker's requests, so it finds the least loaded server better than the router.
        is_routed = order and len(servers) > 1 and self.router.strategy != "least_loaded"
        preferred = self.router.take(servers, order.body) if order and is_routed else None
        name = None
        if order and order.reader and not order.may_restart and (job := current_job.get()):
            job.add_stream(asyncio.current_task())
        try:
            name, server = await self._obtain(servers, preferred, order)
            yield server
        finally:
            if name:
                self._release(name)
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

    def granted(self, grants: Mapping[str, str]) -> None:
        for name, server in grants.items():
            # One that was given up meanwhile is on its way to be released.
            if (asked := self._asked.pop(name, None)) and not asked[1].done():
                self.held.add(name)
                asked[1].set_result(server)

    def ask_again(self) -> None:
        """Joining drops every ask that Redis had."""
        self.to_ask = {name: ask for name, (ask, _) in self._asked.items()}

    async def _obtain(self, servers: Sequence[str], preferred: str | None, order: Order | None) -> tuple[str, str]:
        job = current_job.get() if order else None
        if job and job.permit_at is not None and job.permit_at in ([preferred] if preferred else servers):
            server, job.permit_at = job.permit_at, None
            return job.lease.token, server
        if job:
            self.release_unused(job)
        name = f"ask{next(self._numbers)}"
        lane = job.lease.lane if job else "default" if order else "critical"
        tenant = job.lease.tenant if job else DEFAULT_TENANT
        is_suspect = order is not None and order.deaths >= DEATHS_OF_A_SUSPECT
        return name, await self._ask(Ask(name, lane, tenant, tuple(servers), is_suspect, preferred))

    async def _ask(self, ask: Ask) -> str:
        grant: asyncio.Future[str] = asyncio.get_running_loop().create_future()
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

    def _release(self, name: str) -> None:
        self.held.discard(name)
        self.to_release.append(name)
        self._on_news()
