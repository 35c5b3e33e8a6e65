"""The worker's gate: each request to a server holds a permit from the queue."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

from forebay.admission.sizes import Sizer
from forebay.queue.records import DEFAULT_TENANT
from forebay.servers.call import InferenceCall
from forebay.servers.routing import Router
from forebay.session.permits import PermitClient, PermitMetrics
from forebay.task_context.job import RunningJob, current_job, is_in_urgent_job
from forebay.worker.slots import Slots


class WorkerPermits(PermitClient):
    """Belongs to the job loop."""

    def __init__(
        self,
        slots: Slots,
        router: Router,
        sizer: Sizer,
        meter: PermitMetrics,
        pool_of: Callable[[Sequence[str]], str],
        on_news: Callable[[], None],
    ) -> None:
        super().__init__(router, sizer, pool_of, on_news)
        self._slots = slots
        self._meter = meter

    @asynccontextmanager
    async def permit(self, servers: Sequence[str], call: InferenceCall | None) -> AsyncIterator[str]:
        preferred = self._prefer(servers, call)
        name, job = None, current_job.get() if call else None
        if call and call.reader and not call.may_restart and job:
            job.add_stream(asyncio.current_task())
        try:
            name, server = await self._obtain(servers, preferred, call, job)
            yield server
        finally:
            use = call.use if call else None
            if call:
                call.use = None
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

    def slot_released(self, *, for_outage: bool) -> AbstractAsyncContextManager[None]:
        job = current_job.get()
        return self._slots.release(job, for_outage=for_outage) if job else nullcontext()

    def release_unused(self, job: RunningJob) -> None:
        if job.permit_at is not None:
            job.permit_at = None
            self._release(job.lease.token)

    async def _obtain(
        self, servers: Sequence[str], preferred: str | None, call: InferenceCall | None, job: RunningJob | None
    ) -> tuple[str, str]:
        if job and job.permit_at is not None and job.permit_at in ([preferred] if preferred else servers):
            server, job.permit_at = job.permit_at, None
            return job.lease.token, server
        ask = self._ask_for(servers, preferred, call)
        if job:
            ask.lane, ask.tenant = job.lease.lane, job.lease.tenant
            ask.from_user_task = job.lease.need.is_task
            self.release_unused(job)
        grant = await self._ask(ask)
        if ask.from_user_task:
            self._meter.count_wait(ask.lane, ask.model, grant.waited_seconds, is_bypass=grant.is_bypass)
        return ask.permit, grant.server
