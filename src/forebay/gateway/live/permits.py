"""The gateway's session with the queue, through which a live request gets a permit as a worker's request does."""

import asyncio
import os
import socket
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass

from forebay.errors import ScriptFailed
from forebay.gateway.errors import RETRY_SECONDS, ApiError
from forebay.queue.connection import REDIS_ERRORS, AsyncRedis
from forebay.queue.records import GATEWAY_PREFIX
from forebay.servers.call import InferenceCall
from forebay.session.heartbeat import worker_report
from forebay.session.permits import Permit, PermitClient
from forebay.session.session import Session
from forebay.settings import Settings
from forebay.telemetry.metrics import Metrics

_LEAVE_SECONDS = 2


@dataclass(slots=True)
class LiveContext:
    """Says for whom the current live request is made."""

    tenant: str
    lane: str
    deadline: float | None
    """When it gives up waiting for a permit, on the loop's clock. With None it waits as long as its caller does."""
    check_again: Callable[[], Awaitable[None]] | None = None
    """Raises if the tenant may no longer send the request, once that has its permit."""


live_context: ContextVar[LiveContext] = ContextVar("forebay_live_context")


class GatewayPermits(PermitClient):
    """Asks for a permit in the name of the live request, and waits no longer than `gateway.wait_seconds`."""

    @property
    def is_caller_urgent(self) -> bool:
        return live_context.get().lane == "critical"

    async def _obtain(self, servers: Sequence[str], preferred: str | None, call: InferenceCall | None) -> Permit:
        ask = self._request_for(servers, preferred, call)
        if call is None:
            return await self._ask(ask, counts_wait=False)
        context, seconds = live_context.get(), self.servers.settings.gateway.wait_seconds
        ask.tenant, ask.lane = context.tenant, context.lane
        try:
            # After a failure the wait starts again, since the time at the failed server was not spent waiting.
            is_anew = call.failed_at and context.deadline is not None
            async with asyncio.timeout(seconds) if is_anew else asyncio.timeout_at(context.deadline):
                permit = await self._ask(ask, counts_wait=True)
        except TimeoutError:
            self.servers.want_room()
            message = f"No server had room within gateway.wait_seconds, {seconds:g} s"
            raise ApiError(429, "server_overloaded", message, retry_after=RETRY_SECONDS) from None
        try:
            if context.check_again:
                await context.check_again()
        except BaseException:
            self._release(permit.name)
            raise
        return permit


class GatewaySession(Session):
    """To Redis, a gateway is a worker with no queues and no slots."""

    def __init__(self, settings: Settings, client: AsyncRedis, metrics: Metrics) -> None:
        self._crashes: asyncio.Queue[BaseException] = asyncio.Queue()
        name, permits = GATEWAY_PREFIX + uuid.uuid4().hex, GatewayPermits(settings, metrics)
        super().__init__(name, settings, client, permits, self._report_crash, is_direct=True)

    async def serve(self) -> None:
        """Run the session and its heartbeat until one of their parts crashes."""
        shown_as = f"gateway-{os.getpid()}@{socket.gethostname()}"
        heartbeat = self.start_heartbeat(lambda: worker_report(shown_as, 0, (), self.servers, {}, {}))
        try:
            async with asyncio.TaskGroup() as group:
                for service in self.services():
                    group.create_task(service)
                if not self._settings.probe_on_demand:
                    group.create_task(self.servers.refresh())
                raise await self._crashes.get()
        finally:
            heartbeat.stop()

    async def leave(self) -> None:
        """Leave if Redis answers soon. Otherwise the permits come back when they lapse."""
        with suppress(*REDIS_ERRORS, ScriptFailed):
            async with asyncio.timeout(_LEAVE_SECONDS):
                await super().leave()

    def _report_crash(self, error: BaseException) -> None:
        self._loop.call_soon_threadsafe(self._crashes.put_nowait, error)
