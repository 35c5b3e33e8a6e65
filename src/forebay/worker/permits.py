"""The permits of a worker's requests, which are asked for in the name of the job that is running."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext

from forebay.admission.sizes import RequestUsage
from forebay.servers.call import InferenceCall
from forebay.session.permits import Permit, PermitClient
from forebay.settings import Settings
from forebay.task_context.job import RunningJob, current_job, is_in_urgent_job
from forebay.telemetry.metrics import Metrics
from forebay.worker.slots import Slots


class WorkerPermits(PermitClient):
    """Uses the permit that came with a job's claim where it can, and otherwise asks for one."""

    def __init__(self, settings: Settings, metrics: Metrics | None, slots: Slots) -> None:
        super().__init__(settings, metrics)
        self._slots = slots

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
        """Return the permit that came with the job's claim, if no request has taken it."""
        if job.permit_at is not None:
            job.permit_at = None
            self._release(job.lease.token)

    def _charges_for_chunks(self, usage: RequestUsage) -> bool:
        # A tenant does not pay for the start of an answer that its server broke off, or that this worker handed back.
        job = current_job.get()
        return not usage.has_failed and not (job and job.will_run_again)

    async def _obtain(self, servers: Sequence[str], preferred: str | None, call: InferenceCall | None) -> Permit:
        job = current_job.get() if call else None
        if job and call and call.reader and not call.may_restart:
            job.add_stream(asyncio.current_task())
        if job and job.permit_at is not None and job.permit_at in ([preferred] if preferred else servers):
            server, job.permit_at = job.permit_at, None
            return Permit(job.lease.token, server, job.lease.tenant)
        ask = self._request_for(servers, preferred, call)
        if job:
            ask.lane, ask.tenant, ask.from_user_task = job.lease.lane, job.lease.tenant, job.lease.need.is_task
            ask.job_id = job.lease.id
            self.release_unused(job)
        # The wait of a built-in job was counted when it was claimed.
        return await self._ask(ask, counts_wait=ask.from_user_task)
