"""The worker's gate: each request to a server holds a permit from the queue."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

from forebay.admission.sizes import Sizer
from forebay.client.order import Order
from forebay.client.routing import Router
from forebay.queue.records import DEFAULT_TENANT
from forebay.runtime.held import HeldJob, current_job, is_in_urgent_job
from forebay.runtime.meter import Meter
from forebay.runtime.permit_book import PermitBook
from forebay.runtime.slots import Slots


class Permits(PermitBook):
    """Belongs to the job loop."""

    def __init__(
        self,
        slots: Slots,
        router: Router,
        sizer: Sizer,
        meter: Meter,
        pool_of: Callable[[Sequence[str]], str],
        on_news: Callable[[], None],
    ) -> None:
        super().__init__(router, sizer, pool_of, on_news)
        self._slots = slots
        self._meter = meter

    @asynccontextmanager
    async def permit(self, servers: Sequence[str], order: Order | None) -> AsyncIterator[str]:
        preferred = self._prefer(servers, order)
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

    @property
    def is_caller_urgent(self) -> bool:
        return is_in_urgent_job()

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

    async def _obtain(
        self, servers: Sequence[str], preferred: str | None, order: Order | None, job: HeldJob | None
    ) -> tuple[str, str]:
        if job and job.permit_at is not None and job.permit_at in ([preferred] if preferred else servers):
            server, job.permit_at = job.permit_at, None
            return job.lease.token, server
        ask = self._ask_for(servers, preferred, order)
        if job:
            ask.lane, ask.tenant = job.lease.lane, job.lease.tenant
            ask.is_a_tasks = job.lease.need.is_task
            self.release_unused(job)
        grant = await self._ask(ask)
        if ask.is_a_tasks:
            self._meter.count_wait(ask.lane, ask.model, grant.waited_seconds, is_bypass=grant.is_bypass)
        return ask.permit, grant.server
