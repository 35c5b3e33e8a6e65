"""One inference server: sending it a request, and judging whose fault a failure was."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

from forebay import errors
from forebay.admission.sizes import RequestUsage
from forebay.protocol.requests import SALT, has_tenants_salt
from forebay.protocol.server_metrics import ServerMetrics, parse_metrics
from forebay.servers.call import InferenceCall, RetryableFailure, parse_retry_after
from forebay.servers.discovery import Catalog, discover
from forebay.servers.exchange import Exchange, LargeReplies
from forebay.servers.gates import Gate
from forebay.servers.health.breaker import Breaker
from forebay.servers.health.canary import Canary, CanaryResult, SingleFlight, Target, TargetChecks
from forebay.servers.health.overload import Overload
from forebay.servers.health.progress import OpenRequest, PrefillTimes, ProgressWatch
from forebay.servers.http import ServerConnection
from forebay.servers.observation import Observation
from forebay.settings import Settings
from forebay.telemetry.logs import ThrottledLog
from forebay.telemetry.metrics import RequestMetrics

logger = logging.getLogger(__name__)

T = TypeVar("T")

_LOAD_TIMEOUT_SECONDS = 4
_SENT_TOGETHER = 0.1
"""Requests sent within this share of the timeout may reach the server in any order."""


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
    """It timed out while the server was answering the requests that were ahead of it, and no later one."""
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


def _use_of(failure: FailedAttempt, seen: Observation) -> RequestUsage | None:
    if isinstance(failure.error, errors.ServerOverloaded):
        return RequestUsage(is_refused=True)
    has_run_too_long = (
        isinstance(failure.error, errors.GenerationTimeout | errors.ReadTimeout) and not failure.was_queued
    )
    return RequestUsage(model=failure.target.model) if has_run_too_long or seen.chunks else None


class Server:
    def __init__(self, connection: ServerConnection, context: PoolContext) -> None:
        settings, on_change = context.settings, context.on_change
        self.connection = connection
        self.url = url = connection.url
        self.catalog: Catalog | None = None
        self.problem: errors.InferenceError | None = None
        """Why the last discovery failed, if it did, or that the server is asleep."""
        self.is_asleep = False
        self.ignores_constraints: bool | None = None
        """Whether it answers a request with `structured_outputs` as if that were not there. None until it is asked."""
        self._refuses_salts: bool | None = None
        self.incidents = 0
        self.load: ServerMetrics | None = None
        self.is_draining = False
        self.is_retired = False
        """It has left the set. Its open requests run on, and none of them is to blame if it fails."""
        self.breaker = Breaker(url, settings.breaker, self._probe, on_change)
        self._is_idle = asyncio.Event()
        self._context = context
        self._timeout = settings.request_timeout_seconds
        self._on_change = on_change
        self._exchange = Exchange(connection, context.large_replies)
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
        self._sent = 0
        self._round_trip = math.inf
        self._youngest_answer_sent_at = -math.inf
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
        """Someone says that it is there, so an open breaker need not rest to its end."""
        if await self.refresh() and not self.breaker.is_closed:
            self.breaker.close()

    async def read_load(self) -> None:
        """Only from a server that has had work since the last reading, since polling would keep an idle one awake."""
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

    async def would_ignore_constraints(self, call: InferenceCall, target: Target) -> bool:
        """Return whether the server ignores `structured_outputs`, asking it once. The caller holds a permit for it.

        It raises a FailedAttempt or a RetryableFailure if the server cannot say.
        """
        if self.ignores_constraints is None:
            self.ignores_constraints = await self._asked(call, target, self.checks.ignores_constraints(target))
        return self.ignores_constraints

    async def _asked(self, call: InferenceCall, target: Target, check: Awaitable[bool]) -> bool:
        epoch, incidents = self.breaker.epoch, self.incidents
        try:
            return await self._watched(call, target, check)
        except errors.InferenceError as error:
            raise FailedAttempt(error, target, b"", epoch, incidents, time.monotonic(), 0) from None

    async def _watched(self, call: InferenceCall, target: Target, check: Awaitable[T]) -> T:
        """Wait for a check as for a request, so that the order moves on if the server turns out to hang."""
        request = self.progress.open(call, target)
        try:
            async with request.limit:
                return await check
        except TimeoutError:
            assert request.error is not None
            raise RetryableFailure(request.error, spends_attempt=False) from None
        finally:
            self._close(request)

    def _close(self, request: OpenRequest) -> None:
        self.progress.close(request)
        if not self.open_requests:
            self._is_idle.set()

    def give_up(self) -> None:
        """Take the server as ill, without waiting for requests to fail there."""
        self._count_incident(self.breaker.epoch)
        if not self.is_retired:
            self.breaker.open()

    async def until_idle(self) -> None:
        while self.open_requests:
            self._is_idle.clear()
            await self._is_idle.wait()

    async def verify_alive(self, call: InferenceCall, target: Target) -> None:
        """Raise a RetryableFailure unless the server is alive now. The caller holds a permit for it.

        Without this a request that is sent into an outage again and again would be blamed for a death each time.
        """
        epoch = self.breaker.epoch
        if await self._watched(call, target, self._alive_check.result()) is CanaryResult.UNHEALTHY:
            self._count_incident(epoch)
            raise RetryableFailure(errors.CircuitOpen(f"The server at {self.url} is unhealthy"), spends_attempt=False)

    async def post(self, target: Target, call: InferenceCall, queued_seconds: float) -> dict[str, Any]:
        """Send one request. A Failure is for `judge`, which is called once the permit is released."""
        body = {**call.body, "model": target.model}
        if not has_tenants_salt(body):
            return await self._post_observed(target, call, target.route.encode(body), queued_seconds)
        if not self._refuses_salts:
            try:
                return await self._post_observed(target, call, target.route.encode(body), queued_seconds)
            except FailedAttempt as failure:
                if not await self._is_for_its_salt(failure, call):
                    raise
        del body[SALT]
        return await self._post_observed(target, call, target.route.encode(body), queued_seconds)

    async def _is_for_its_salt(self, failure: FailedAttempt, call: InferenceCall) -> bool:
        """A canary decides, since an error can quote the request, and a tenant could so turn off everyone's salt."""
        error, target = failure.error, failure.target
        if self._refuses_salts is False or error.status not in (400, 422):
            return False
        self._refuses_salts = self._refuses_salts or await self._asked(call, target, self.checks.refuses_salts(target))
        if self._refuses_salts:
            self._throttled_log.warn(
                f"Inference server at {self.url} takes no {SALT}, so tenants share any cache there."
            )
        return self._refuses_salts

    async def _post_observed(
        self, target: Target, call: InferenceCall, content: bytes, queued_seconds: float
    ) -> dict[str, Any]:
        metrics = self._context.metrics
        with Observation(
            self.url, target, call, metrics, queued_seconds=queued_seconds, round_trip=self._round_trip
        ) as seen:
            request = self.progress.open(call, target)
            self._was_busy = True
            try:
                # It stands if the request is cancelled: the server has worked on it, and will not say how much.
                call.use = RequestUsage(model=target.model)
                seen.answer = answer = await self._post(request, content, seen)
                tokens = target.route.usage(answer)[:2]
                seconds = time.monotonic() - request.sent_at
                self._context.prefill_times.note(request, tokens[0], seconds)
                use = RequestUsage(tokens if any(tokens) else None, seconds, model=target.model)
                call.use = use if target.route.needs_engine else None
            except FailedAttempt as failure:
                seen.error = failure.error
                call.use = _use_of(failure, seen)
                raise
            finally:
                self._close(request)
        return answer

    async def _post(self, request: OpenRequest, content: bytes, seen: Observation) -> dict[str, Any]:
        target, sent_at = request.target, request.sent_at
        epoch, incidents, answers = self.breaker.epoch, self.incidents, self._canary.answers
        number = self._sent = self._sent + 1
        try:
            body = await self._exchange.send(request, content, seen)
        except errors.InferenceError as error:
            is_unanswered = isinstance(error, errors.GenerationTimeout | errors.ReadTimeout) and error.status is None
            is_overtaken = self._youngest_answer_sent_at > sent_at + _SENT_TOGETHER * self._timeout
            was_queued = is_unanswered and not seen.chunks and self._canary.answers > answers and not is_overtaken
            retry_after = parse_retry_after(seen.reply_headers.get("retry-after"))
            now = time.monotonic()
            raise FailedAttempt(
                error, target, content, epoch, incidents, now, now - sent_at, retry_after, was_queued, number
            ) from None
        if not target.route.needs_engine:
            # The tokenizer answers with the engine dead too.
            return body
        self._canary.answers += 1
        self.progress.note_answer()
        self._youngest_answer_sent_at = max(self._youngest_answer_sent_at, sent_at)
        self._last_answered = target
        self._overload.answered()
        self.breaker.record(epoch, succeeded=True)
        return body

    async def judge(self, failure: FailedAttempt) -> Exception:
        """The error itself if it is final, or else a RetryableFailure that says whether an attempt is spent."""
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
        # A request that was out while the server was ill is not to blame, though the server has recovered since.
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
            self.ignores_constraints = self._refuses_salts = None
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
            self.ignores_constraints = self._refuses_salts = None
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
        """What last worked comes first, so that one broken model or adapter does not condemn its server."""
        assert self.catalog is not None
        catalog = self.catalog
        used = [
            Target(target.route, catalog.base_of(target.model))
            for target in (self._last_answered, self._last_failed)
            if target and target.route in catalog.routes and catalog.offers(target.model)
        ]
        models = [target.model for target in used] or list((catalog.models or {}).values())
        return list(dict.fromkeys([*used, *(Target(route, model) for model in models[:1] for route in catalog.routes)]))
