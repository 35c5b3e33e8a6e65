"""The pool of servers: keeps what is known of them fresh, and makes one attempt at a request."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine
from contextlib import suppress
from contextvars import Context
from typing import Any, TypeVar

from forebay import errors
from forebay.protocol.routes import Route
from forebay.protocol.structured import has_constraint
from forebay.servers.call import DEATHS_OF_A_KILLER, InferenceCall, RetryableFailure, ServerInDoubt
from forebay.servers.discovery import Placement
from forebay.servers.exchange import LargeReplies
from forebay.servers.gates import Gate, LimitedGate
from forebay.servers.health.canary import Target
from forebay.servers.health.monitor import FailedAttempt, PoolContext
from forebay.servers.health.outliers import Outliers
from forebay.servers.health.progress import PrefillTimes
from forebay.servers.readiness import NoServer, Readiness, ignored_constraint
from forebay.servers.registry import ServerRegistry
from forebay.servers.server import Server
from forebay.settings import Settings
from forebay.system.aio import wait_at_most
from forebay.telemetry.logs import ThrottledLog
from forebay.telemetry.metrics import RequestMetrics

logger = logging.getLogger(__name__)

T = TypeVar("T")

_LOAD_SECONDS = 5
_WANTED_REFRESH_SECONDS = 2
_ROUTINE_REFRESH_SECONDS = 30
_VERDICT_SECONDS = 0.1
"""A request that could move on without a canary's verdict still waits this long for it, as most come at once."""
_STRAGGLER_SECONDS = 0.5
"""How long a direct call waits for the last servers to say what they offer, when another could take it."""

ShareModels = Callable[[Collection[str]], Awaitable[Collection[str]]]
"""Takes the models seen here, and returns those that anyone has seen."""


def log_crash(error: BaseException) -> None:
    logger.critical("A background task of the client crashed", exc_info=error)


class ServerPool(Readiness):
    """Sends requests to the servers, and follows what they offer. It belongs to one event loop."""

    def __init__(
        self,
        settings: Settings,
        gate: Gate,
        *,
        is_direct: bool = False,
        share_models: ShareModels | None = None,
        metrics: RequestMetrics | None = None,
        on_change: Callable[[], None] = lambda: None,
        on_crash: Callable[[BaseException], None] = log_crash,
    ) -> None:
        """`is_direct` says that there is no queue: someone waits for each request, and it cannot be put back."""
        self.is_closed = False
        self.gate = gate
        self._share_models = share_models
        self._on_change = on_change
        self._on_crash = on_crash
        self._metrics = metrics
        self.large_replies = LargeReplies(settings.usable_memory if is_direct else settings.held_bytes)
        context = PoolContext(
            settings,
            gate,
            metrics,
            self._changed,
            self._until_probe_is_wanted,
            self._can_move,
            self.in_background,
            PrefillTimes(settings),
            self.large_replies,
        )
        super().__init__(
            settings, ServerRegistry(context), Outliers(settings.breaker, self._changed), is_direct=is_direct
        )
        self._background_tasks: set[asyncio.Task[Any]] = set()
        self._demand = asyncio.Event()
        self._change = asyncio.Event()
        self.throttled_log = ThrottledLog()
        self._is_wanted = False
        self._is_used = False

    async def until_another_for(self, call: InferenceCall) -> None:
        while not self.has_another_for(call):
            await self._change.wait()

    async def attempt(self, call: InferenceCall) -> dict[str, Any]:
        """Send the request once. Raises a RetryableFailure if it may be sent again, or else its final error."""
        self._is_used = True
        self._demand.set()
        self.large_replies.urgent_work += call.is_urgent
        try:
            return await self._attempt(call)
        except NoServer:
            if call.is_urgent:
                self.hurry(call.route, call.model)
            raise
        finally:
            self.large_replies.urgent_work -= call.is_urgent

    async def _attempt(self, call: InferenceCall) -> dict[str, Any]:
        model, urls = await self.find(call.route, call.model)
        target = Target(call.route, model)
        if call.failed_at:
            urls = self.candidates(call)
        if self.is_direct and not call.model:
            self._last_defaults[call.route] = model
        if is_constrained := call.route.generates and has_constraint(call.body):
            urls = self._obeying_constraints(call, urls)
        trial = self.outliers.take_trial(target, call, urls)
        queued_since = time.monotonic() - self.gate.take_queued_seconds()
        async with self.gate.permit((trial,) if trial else urls, call) as url:
            server = self.registry.by_url.get(url)
            if server is None or not server.is_ready or (not trial and self._has_lost_its_place(server, target, call)):
                raise self._no_server(call.route, call.model)
            try:
                if call.deaths:
                    await server.verify_alive(call, target)
                if is_constrained and await server.would_ignore_constraints(call, target):
                    raise NoServer(ignored_constraint(url))
                sent_at = time.monotonic()
                answer = await server.post(target, call, sent_at - queued_since)
            except FailedAttempt as caught:
                failure = caught
            else:
                self.outliers.note_answer(server, target, call, sent_at, self.registry.by_url)
                return answer
        raise await self._verdict_on(server, failure, call)

    async def _verdict_on(self, server: Server, failure: FailedAttempt, call: InferenceCall) -> Exception:
        """Return a RetryableFailure if the request may be sent again, and else its final error."""
        url = server.url
        call.failed_at.add(url)
        call.verifiers -= {url}
        verdict = await self._judge(server, failure, call)
        if isinstance(failure.error, errors.ServerOverloaded):
            self.outliers.note_overload(server, failure.target)
        blames_the_request = not isinstance(verdict, RetryableFailure) or verdict.spends_attempt
        can_be_tried_elsewhere = blames_the_request and call.route.needs_engine and not call.is_past_retrying
        if can_be_tried_elsewhere and await self.outliers.doubt(
            server, failure, call, self.offering(call.route, call.model)
        ):
            verdict = ServerInDoubt(failure.error)
        if server.catalog and not server.catalog.offers(failure.target.model):
            # It has changed its model, and a request that names none may fit the new one.
            call.failed_at.discard(url)
        if isinstance(verdict, RetryableFailure) and verdict.server_died and call.deaths + 1 >= DEATHS_OF_A_KILLER:
            return errors.KilledServer(
                f"Servers kept dying under this request, also when it was the only suspect. The last was {url}."
            )
        if self._metrics and isinstance(verdict, RetryableFailure):
            self._metrics.count_retry(attempt_spent=verdict.spends_attempt)
        return verdict

    async def until_ready(self, call: InferenceCall) -> None:
        with suppress(errors.InvalidModel):
            while not self.ready_for(call.route, call.model).servers:
                self.want(call.route, call.model)
                if call.is_urgent:
                    self.hurry(call.route, call.model)
                await wait_at_most(_WANTED_REFRESH_SECONDS, self._change.wait())

    def want(self, route: Route, requested: str | None) -> None:
        """Look for a server soon, since something waits for a model that no ready server offers."""
        self._is_wanted = True
        self._demand.set()
        with suppress(errors.InvalidModel):
            model, urls = self.place(route, requested)
            if model and not urls and self.any_is_healthy:
                self.throttled_log.warn(
                    f"Jobs are waiting for the model {model!r}, which no server offers at the moment"
                )

    def hurry(self, route: Route | None = None, requested: str | None = None) -> None:
        """Probe servers with open breakers early, since urgent work waits for them. Without a route, probe all."""
        offering = self.offering(route, requested) if route else []
        for server in offering or self.all:
            server.breaker.hurry()
        if route and offering:
            self.outliers.hurry(Target(route, self.place(route, requested).model))

    def want_room(self) -> None:
        """Look for new servers at the next routine check, since something waits because the present ones are full."""
        self._is_used = True

    async def refresh(self) -> list[errors.InferenceError]:
        """Ask each server what it offers, and return the problems. One with an open breaker is left to its probes."""
        await self.registry.follow_addresses()
        servers = [server for server in self.registry.by_url.values() if server.breaker.is_closed]
        await asyncio.gather(*(server.refresh() for server in servers))
        if self._share_models:
            self._once_seen.update(await self._share_models(self._once_seen))
        return self._problems(servers)

    async def keep_fresh(self) -> None:
        """Follow the servers and their models. An idle worker that knows all its servers sends them nothing."""
        routine_at = 0.0
        is_eager = not (self.settings.probe_on_demand or self.is_direct)
        while True:
            await self.registry.follow_addresses()
            is_unknown = any(server.catalog is None or server.is_asleep for server in self.registry.by_url.values())
            is_due = self._is_used and (is_unknown or time.monotonic() >= routine_at)
            is_new = any(server.catalog is None for server in self.registry.by_url.values())
            if self._is_wanted or is_due or (is_new and is_eager):
                is_wanted, self._is_wanted, self._is_used = self._is_wanted, False, False
                problems = await self.refresh()
                for problem in problems if is_wanted else ():
                    self.throttled_log.warn(f"Jobs are waiting. {problem}")
                routine_at = time.monotonic() + _ROUTINE_REFRESH_SECONDS
            await asyncio.sleep(_WANTED_REFRESH_SECONDS)

    async def keep_reading_load(self) -> None:
        while True:
            await asyncio.sleep(_LOAD_SECONDS)
            await asyncio.gather(*(server.read_load() for server in self.all))

    async def close(self) -> None:
        self.is_closed = True
        for task in self._background_tasks:
            task.cancel()
        await asyncio.gather(*self._background_tasks, return_exceptions=True)
        await self.registry.close()

    def in_background(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that runs until it ends or the pool is closed."""
        task = asyncio.create_task(work, context=Context())
        self._background_tasks.add(task)
        task.add_done_callback(self._end_background_task)
        return task

    def _end_background_task(self, task: asyncio.Task[Any]) -> None:
        self._background_tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_crash(error)

    async def _judge(self, server: Server, failure: FailedAttempt, call: InferenceCall) -> Exception:
        """Judge a failure. A canary can queue for minutes, so a request with no need of its verdict does not wait."""
        has_way_out = call.is_past_retrying or (self.is_direct and self.has_another_for(call))
        if not (has_way_out and failure.error.retryable):
            return await server.judge(failure)
        judging = self.in_background(server.judge(failure))
        await asyncio.wait([judging], timeout=_VERDICT_SECONDS)
        return judging.result() if judging.done() else RetryableFailure(failure.error, spends_attempt=False)

    async def _until_probe_is_wanted(self) -> None:
        if self.settings.probe_on_demand:
            self._demand.clear()
            await self._demand.wait()

    async def find(self, route: Route, requested: str | None) -> Placement:
        """Return what `ready_for` does, first asking the servers if that may be stale. It raises NoServer for none."""
        try:
            placement = self.ready_for(route, requested)
            is_stale = not placement.servers and all(server.catalog is None for server in self.registry.by_url.values())
            if self.is_direct and not placement.servers:
                # Nothing else would look for a model that has gone, before the call fails for it.
                is_stale = is_stale or (self.any_is_healthy and not self.place(route, requested).servers)
                is_stale = is_stale or any(server.is_asleep for server in self.all)
        except errors.InvalidModel:
            # An adapter may have been loaded a moment ago, so a job fails only on a fresh answer.
            is_stale = True
        if is_stale:
            placement = await self._place_afresh(route, requested)
        if not placement.servers:
            raise self._no_server(route, requested)
        return placement

    async def _place_afresh(self, route: Route, requested: str | None) -> Placement:
        epochs = {server: server.breaker.epoch for server in self.registry.by_url.values() if server.is_healthy}
        await (self._refresh_enough(route, requested) if self.is_direct else self.refresh())
        for server, epoch in epochs.items():
            if server.problem and not (server.is_retired or server.is_asleep):
                server.breaker.record(epoch, succeeded=False)
        if all(server.problem or not server.is_healthy for server in self.registry.by_url.values()):
            return Placement("", ())
        return self.ready_for(route, requested)

    async def _refresh_enough(self, route: Route, requested: str | None) -> None:
        refreshing = self.in_background(self.refresh())
        while not (await asyncio.wait([refreshing], timeout=_STRAGGLER_SECONDS))[0]:
            with suppress(errors.InvalidModel):
                if self.ready_for(route, requested).servers:
                    return

    def _changed(self) -> None:
        for server in self.registry.by_url.values():
            self._once_seen.update((server.catalog and server.catalog.models) or ())
        self._change.set()
        self._change = asyncio.Event()
        self._on_change()


async def probe_servers(settings: Settings) -> tuple[ServerPool, list[errors.InferenceError]]:
    """Ask the servers once what they offer, and return their problems with a closed pool that can only be read."""
    servers = ServerPool(settings, LimitedGate(settings))
    try:
        return servers, await servers.refresh()
    finally:
        await servers.close()
