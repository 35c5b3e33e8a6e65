"""What is known of one server's health, and judging whether a failure was its fault or the request's."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from forebay import errors
from forebay.protocol.routes import Route
from forebay.protocol.server_metrics import ServerMetrics, parse_metrics
from forebay.servers.call import InferenceCall, RetryableFailure
from forebay.servers.discovery import Catalog, discover
from forebay.servers.exchange import LargeReplies
from forebay.servers.gates import Gate
from forebay.servers.health.breaker import Breaker
from forebay.servers.health.canary import Canary, CanaryResult, SingleFlight, Target, TargetChecks
from forebay.servers.health.overload import Overload
from forebay.servers.health.progress import PrefillTimes, ProgressWatch
from forebay.servers.http import ServerConnection
from forebay.settings import Settings
from forebay.telemetry.logs import ThrottledLog
from forebay.telemetry.metrics import RequestMetrics

logger = logging.getLogger(__name__)


_LOAD_TIMEOUT_SECONDS = 4


@dataclass(eq=False)
class FailedAttempt(Exception):
    """A request failed, and it is not yet known whether the request or the server is to blame."""

    error: errors.InferenceError
    target: Target
    content: bytes = field(repr=False)
    epoch: int
    incidents: int
    at: float
    seconds: float
    retry_after: float = 0
    was_queued: bool = False
    """Whether it timed out while the server was still answering the requests that were ahead of it."""
    number: int = 0
    """Its place among the requests that were sent to the server."""


@dataclass(frozen=True)
class PoolContext:
    """What all the servers of one client share."""

    settings: Settings
    gate: Gate
    metrics: RequestMetrics | None
    on_change: Callable[[], None]
    until_probe_is_wanted: Callable[[], Awaitable[None]]
    can_move: Callable[[InferenceCall, str], bool]
    """Says whether the request could go to a server other than this one."""
    in_background: Callable[[Coroutine[Any, Any, Any]], asyncio.Task[Any]]
    prefill_times: PrefillTimes
    large_replies: LargeReplies


class MonitoredServer:
    """Follows what one server offers and whether it works. `Server` adds the sending of requests."""

    def __init__(self, connection: ServerConnection, context: PoolContext) -> None:
        settings, on_change = context.settings, context.on_change
        self.connection = connection
        self.url = url = connection.url
        self.catalog: Catalog | None = None
        self.problem: errors.InferenceError | None = None
        """Why the last discovery failed, if it did, or that the server is asleep."""
        self.is_asleep = False
        self.ignores_constraints: dict[Route, bool] = {}
        """For each route that has been asked, whether it answers as if `structured_outputs` were not there."""
        self._refuses_salts: dict[Route, bool] = {}
        self.incidents = 0
        self.load: ServerMetrics | None = None
        self.is_draining = False
        self.is_retired = False
        """Whether it has left the pool. Its open requests run on, and none of them is to blame if it fails."""
        self.breaker = Breaker(url, settings.breaker, self._probe, on_change)
        self._context = context
        self._timeout = settings.request_timeout_seconds
        self._on_change = on_change
        self.progress = ProgressWatch(
            self,
            self._timeout,
            context.prefill_times,
            can_move=lambda call: context.can_move(call, url),
            on_change=on_change,
            start=context.in_background,
        )
        self._canary = Canary(connection, self._timeout)
        self.checks = TargetChecks(self._canary, lambda: context.gate.permit([url], None))
        self._canary_check = SingleFlight(self._send_canary)
        self._alive_check = SingleFlight(self._send_under_callers_permit)
        self._discovery = SingleFlight(self._discover)
        self._last_answered: Target | None = None
        self._last_failed: Target | None = None
        self._was_busy = False
        self._round_trip = math.inf
        self._overload = Overload(on_change)
        self._throttled_log = ThrottledLog()

    @property
    def open_requests(self) -> int:
        return len(self.progress.requests)

    @property
    def is_healthy(self) -> bool:
        return self.catalog is not None and self.breaker.is_closed and not self.is_asleep

    @property
    def breaker_reason(self) -> str | None:
        """Say why the breaker is open, where that is known."""
        return None if self.breaker.is_closed else self._canary.complaint

    @property
    def is_ready(self) -> bool:
        return self.is_healthy and not (self._overload.is_paused or self.is_draining)

    @property
    def pause_seconds(self) -> float:
        return self._overload.seconds_left

    async def refresh(self) -> bool:
        """Ask again what the server offers, and say whether it answered."""
        return await self._discovery.result()

    async def come_back(self) -> None:
        """Close the breaker at once if the server answers, since a user has said that it is back."""
        if await self.refresh() and not self.breaker.is_closed:
            self.breaker.close()

    async def read_load(self) -> None:
        """Read the metrics of a server that has had work since the last reading. Polling would keep an idle one
        awake."""
        was_busy, self._was_busy = self._was_busy or self.open_requests, False
        self.load = await self.read_metrics() if was_busy else None

    async def read_metrics(self) -> ServerMetrics | None:
        """Read /metrics if the server gives them, and note from them whether it is asleep."""
        try:
            metrics = parse_metrics((await self.connection.send("/metrics", None, _LOAD_TIMEOUT_SECONDS)).content)
        except errors.InferenceError:
            return None
        if metrics.is_asleep != self.is_asleep:
            self.is_asleep = metrics.is_asleep
            self.problem = self._sleep_problem()
            self._on_change()
        return metrics

    async def send_canary(self) -> CanaryResult:
        return await self._canary_check.result()

    def give_up(self) -> None:
        """Open the breaker, without waiting for requests to fail there."""
        self._count_incident(self.breaker.epoch)
        if not self.is_retired:
            self.breaker.open()

    async def judge(self, failure: FailedAttempt) -> Exception:
        """Return the error itself if it is final, or else a RetryableFailure that says whether an attempt is spent."""
        error = failure.error
        if isinstance(error, errors.ServerOverloaded):
            self._throttled_log.warn(
                f"Inference server at {self.url} turns requests away with {error.status}. They wait."
            )
            return self._back_off(failure)
        if self.is_asleep and error.retryable:
            return RetryableFailure(error, spends_attempt=False)
        if failure.was_queued and failure.epoch == self.breaker.epoch:
            self._throttled_log.warn(
                f"Requests time out in the queue of the server at {self.url}, and are sent again. "
                "If that goes on, set admission.max_requests to about what it runs at once."
            )
            return RetryableFailure(error, spends_attempt=False)
        if isinstance(error, errors.InvalidModel | errors.Unauthorized):
            # A proxy with no server behind it answers 404, and so does a server that came back with another model.
            if not await self.refresh():
                return self._blame_server(failure)
            if self.catalog and not self.catalog.offers(failure.target.model):
                return RetryableFailure(error, spends_attempt=False)
        if isinstance(error, errors.ServerUnreachable):
            return self._blame_server(failure)
        # An engine that dies for want of memory says so to every request that it had.
        if not error.retryable and not (isinstance(error, errors.OutOfMemory) and error.status != 507):
            return error
        return await self._judge_by_canary(failure)

    async def _judge_by_canary(self, failure: FailedAttempt) -> Exception:
        error = failure.error
        if self.is_retired:
            return self._blame_server(failure)
        if failure.epoch != self.breaker.epoch:
            return self._blame_server(failure, died=True)

        self._last_failed = failure.target
        verdict = await self._canary_check.result()
        if verdict is CanaryResult.UNHEALTHY:
            return self._blame_server(failure, died=True)
        if verdict is CanaryResult.BUSY:
            return self._back_off(failure)
        # A request that was out while the server was down is not to blame, though the server has recovered since.
        had_incident = failure.incidents != self.incidents
        if not (had_incident or error.retryable):
            return error
        return RetryableFailure(
            error, spends_attempt=not had_incident, retry_after=failure.retry_after, server_died=had_incident
        )

    def retire(self) -> None:
        self.is_retired = True
        self.breaker.stop()

    def stop(self) -> None:
        self.retire()
        self._canary_check.cancel()
        self._alive_check.cancel()
        self._discovery.cancel()
        self.checks.cancel()
        self._overload.stop()

    def _back_off(self, failure: FailedAttempt) -> RetryableFailure:
        wait = self._overload.refused(hash(failure.content), failure.retry_after)
        return RetryableFailure(failure.error, spends_attempt=False, retry_after=wait)

    def _blame_server(self, failure: FailedAttempt, *, died: bool = False) -> RetryableFailure:
        self._count_incident(failure.epoch)
        return RetryableFailure(failure.error, spends_attempt=False, server_died=died)

    def _count_incident(self, epoch: int) -> None:
        if epoch == self.breaker.epoch:
            self.incidents += 1
            self.ignores_constraints, self._refuses_salts = {}, {}
        if not self.is_retired:
            self.breaker.record(epoch, succeeded=False)

    async def _discover(self) -> bool:
        started = time.monotonic()
        try:
            catalog = await discover(self.connection)
        except errors.InferenceError as error:
            self.problem = error
            return False
        self._round_trip = min(self._round_trip, time.monotonic() - started)
        await self.read_metrics()
        self.problem = self._sleep_problem()
        known, self.catalog = self.catalog, catalog
        if catalog != known:
            logger.info("Inference server at %s offers %s", self.url, ", ".join(catalog.models or ["any model"]))
            self.ignores_constraints, self._refuses_salts = {}, {}
            self._on_change()
        return not self.is_asleep

    def _sleep_problem(self) -> errors.InferenceError | None:
        return errors.ModelNotLoaded(f"Inference server at {self.url} is asleep") if self.is_asleep else None

    async def _probe(self) -> bool:
        await self._context.until_probe_is_wanted()
        return await self.refresh() and await self._canary_check.result() is not CanaryResult.UNHEALTHY

    async def _send_canary(self) -> CanaryResult:
        async with self._context.gate.permit([self.url], None):
            return await self._send_under_callers_permit()

    async def _send_under_callers_permit(self) -> CanaryResult:
        verdict = await self._canary.send(self._canary_targets())
        if verdict is CanaryResult.HEALTHY:
            self.breaker.record(self.breaker.epoch, succeeded=True)
        return verdict

    def _canary_targets(self) -> list[Target]:
        """Return what a canary should ask for. What last worked comes first, so one broken model condemns no server."""
        assert self.catalog is not None
        catalog = self.catalog
        used = [
            Target(target.route, catalog.base_of(target.model))
            for target in (self._last_answered, self._last_failed)
            if target and target.route in catalog.routes and catalog.offers(target.model)
        ]
        models = [target.model for target in used] or list((catalog.models or {}).values())
        return list(dict.fromkeys([*used, *(Target(route, model) for model in models[:1] for route in catalog.routes)]))
