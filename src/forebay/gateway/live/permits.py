"""The gateway's gate: a live request takes a permit from the queue, as a worker's request does."""

import asyncio
import os
import socket
import threading
import uuid
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass

from forebay.admission.sizes import RequestUsage
from forebay.errors import ScriptFailed
from forebay.gateway.errors import RETRY_SECONDS, ApiError
from forebay.messages.parse import EnqueueSettings
from forebay.queue import claiming, consumer, finishing
from forebay.queue.connection import RECONNECT_SECONDS, REDIS_ERRORS, AsyncRedis, OutageLog
from forebay.queue.records import GATEWAY_PREFIX, FreeSlots, Grant, PermitRequest
from forebay.servers.call import InferenceCall
from forebay.servers.pool import ServerPool
from forebay.servers.routing import Router
from forebay.session.heartbeat import Heartbeat, hold_seconds, worker_report
from forebay.session.limit_prober import LimitProber
from forebay.session.permits import PermitClient, PermitMetrics
from forebay.session.session import listen_for_wakes
from forebay.settings import Settings
from forebay.telemetry.metrics import Metrics

_BACKSTOP_SECONDS = 1.0
_LEAVE_SECONDS = 2
_NO_SLOTS = FreeSlots(0, 0, 0, 0)


@dataclass(slots=True)
class LiveContext:
    tenant: str
    lane: str
    deadline: float
    """For a permit, on the loop's clock."""


live_context: ContextVar[LiveContext] = ContextVar("forebay_ticket")


class GatewayPermits(PermitClient):
    """Belongs to the gateway's loop. To Redis it is a worker with no queues and no slots."""

    def __init__(self, settings: Settings, client: AsyncRedis, metrics: Metrics) -> None:
        self._has_news = asyncio.Event()
        super().__init__(
            Router(settings.routing),
            EnqueueSettings.of(settings).sizer,
            lambda urls: self.servers.pool_of(urls),
            self._has_news.set,
        )
        self.name = GATEWAY_PREFIX + uuid.uuid4().hex
        self._settings = settings
        self._client = client
        self._has_changed = threading.Event()
        self._loop = asyncio.get_running_loop()
        self._crashes: asyncio.Queue[BaseException] = asyncio.Queue()
        self.servers: ServerPool = ServerPool(
            settings,
            self,
            is_direct=True,
            share_models=self._remember,
            metrics=metrics,
            on_change=self._has_changed.set,
            on_crash=self._on_crash,
        )
        self._meter = PermitMetrics(metrics, lambda: self.servers)
        self._prober = LimitProber(self.servers, client)
        self._step = 0
        self._has_joined = False

    @asynccontextmanager
    async def permit(self, servers: Sequence[str], call: InferenceCall | None) -> AsyncIterator[str]:
        preferred = self._prefer(servers, call)
        try:
            ask = self._ask_for(servers, preferred, call)
            grant = await (self._in_time(ask, is_first=not call.failed_at) if call else self._ask(ask))
            try:
                yield grant.server
            finally:
                use = _settled(ask, call) if call else None
                self._release(ask.permit, use)
                if call:
                    # Once the reply, for which someone waits, has gone out.
                    asyncio.get_running_loop().call_soon(self._count, ask, grant, use)
        finally:
            if preferred:
                self.router.release(preferred)

    @property
    def is_caller_urgent(self) -> bool:
        return live_context.get().lane == "critical"

    def take_queued_seconds(self) -> float:
        return 0

    def slot_released(self, *, for_outage: bool) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def run(self) -> None:
        shown_as = f"gateway-{os.getpid()}@{socket.gethostname()}"
        heartbeat = Heartbeat(
            self._settings,
            self.name,
            lambda: worker_report(shown_as, 0, (), self.servers, {}, {}),
            self._has_changed,
            self._on_crash,
        )
        heartbeat.start()
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(listen_for_wakes(self._client, self.name, self._wake))
                group.create_task(self.servers.keep_fresh())
                if not self._settings.probe_on_demand:
                    group.create_task(self.servers.refresh())
                group.create_task(self._converse())
                raise await self._crashes.get()
        finally:
            heartbeat.stop()

    async def leave(self) -> None:
        """Once `run` has stopped."""
        with suppress(*REDIS_ERRORS, ScriptFailed):
            async with asyncio.timeout(_LEAVE_SECONDS):
                await self._finish()
                await consumer.leave(self.name).send(self._client)

    async def _in_time(self, ask: PermitRequest, *, is_first: bool) -> Grant:
        context = live_context.get()
        ask.tenant, ask.lane = context.tenant, context.lane
        seconds = self._settings.gateway.wait_seconds
        try:
            # The time at a server that failed was no waiting.
            async with asyncio.timeout_at(context.deadline) if is_first else asyncio.timeout(seconds):
                return await self._ask(ask)
        except TimeoutError:
            self.servers.want_room()
            message = f"No server had room within gateway.wait_seconds, {seconds:g} s"
            raise ApiError(429, "server_overloaded", message, retry_after=RETRY_SECONDS) from None

    def _count(self, ask: PermitRequest, grant: Grant, use: RequestUsage | None) -> None:
        self._meter.count_wait(ask.lane, ask.model, grant.waited_seconds, is_bypass=grant.is_bypass)
        if use and use.tokens:
            self._meter.count_tokens(ask.tenant, use.tokens)

    def _on_crash(self, error: BaseException) -> None:
        """End `run` with the error. Any thread may call this."""
        self._loop.call_soon_threadsafe(self._crashes.put_nowait, error)

    def _wake(self) -> None:
        if self.waiting:
            self._has_news.set()

    async def _converse(self) -> None:
        outage = OutageLog(self._settings.shared_redis_url)
        while True:
            self._has_news.clear()
            try:
                await self._exchange()
            except REDIS_ERRORS as error:
                # The script may or may not have run.
                self._has_joined = False
                outage.failed(error)
                await asyncio.sleep(RECONNECT_SECONDS)
                continue
            outage.succeeded()
            with suppress(TimeoutError):
                async with asyncio.timeout(_BACKSTOP_SECONDS if self.waiting else None):
                    await self._has_news.wait()

    async def _exchange(self) -> None:
        await self._finish()
        if not self._has_joined:
            hold = hold_seconds(self._settings)
            await consumer.join(self.name, self._next_step(), hold_seconds=hold, permits=self.held).send(self._client)
            self._has_joined = True
            self._has_changed.set()
            self.ask_again()
        if self.to_ask or self.waiting:
            await self._claim()

    async def _finish(self) -> None:
        if releases := self.to_release[:]:
            await finishing.finish(self.name, self._next_step(), releases=releases, ttl=0).send(self._client)
            del self.to_release[: len(releases)]

    async def _claim(self) -> None:
        asks, self.to_ask = self.to_ask, {}
        claim = await claiming.claim(
            self.name,
            self._next_step(),
            queues=(),
            slots=_NO_SLOTS,
            rules={},
            asks=asks.values(),
            admission=self._settings.admission,
            server_weights=self.router.weights,
        ).send(self._client)
        if claim is None:
            self._has_joined = False
            self._has_news.set()
            return
        self.granted(claim.grants)
        self._prober.is_starved = claim.starved
        for grant in claim.grants.values():
            self._prober.notice(grant.server)

    def _next_step(self) -> int:
        self._step += 1
        return self._step

    async def _remember(self, seen: Collection[str]) -> Collection[str]:
        try:
            return await consumer.share_models(seen).send(self._client)
        except REDIS_ERRORS:
            return seen


def _settled(ask: PermitRequest, call: InferenceCall) -> RequestUsage | None:
    use, call.use = call.use, None
    if use and not use.tokens and call.chunks and ask.size:
        # Only the last chunk has the usage, and hanging up just before it must not make an answer free.
        return use._replace(tokens=(ask.size.tokens, call.chunks))
    return use
