"""Sending a request to one inference server."""

import asyncio
import math
import time
from collections.abc import Awaitable
from typing import Any, TypeVar

from forebay import errors
from forebay.admission.sizes import RequestUsage
from forebay.protocol.prefixes import BYTES_A_TOKEN
from forebay.protocol.requests import SALT, has_tenants_salt
from forebay.servers.call import InferenceCall, RetryableFailure, parse_retry_after
from forebay.servers.exchange import Exchange
from forebay.servers.health.canary import CanaryResult, Target
from forebay.servers.health.monitor import FailedAttempt, MonitoredServer, PoolContext
from forebay.servers.health.progress import OpenRequest
from forebay.servers.http import ServerConnection, encoded
from forebay.servers.observation import Observation

T = TypeVar("T")

_SENT_TOGETHER = 0.1
"""Requests sent within this share of the timeout may reach the server in any order."""


def _use_of(failure: FailedAttempt, seen: Observation) -> RequestUsage | None:
    if isinstance(failure.error, errors.ServerOverloaded):
        return RequestUsage(is_refused=True)
    has_run_too_long = (
        isinstance(failure.error, errors.GenerationTimeout | errors.ReadTimeout) and not failure.was_queued
    )
    return RequestUsage(model=failure.target.model, has_failed=True) if has_run_too_long or seen.chunks else None


class Server(MonitoredServer):
    def __init__(self, connection: ServerConnection, context: PoolContext) -> None:
        super().__init__(connection, context)
        self._is_idle = asyncio.Event()
        self._exchange = Exchange(connection, context.large_replies)
        self._sent = 0
        self._youngest_answer_sent_at = -math.inf

    async def would_ignore_constraints(self, call: InferenceCall, target: Target) -> bool:
        """Return whether the server ignores `structured_outputs`, asking it once. The caller holds a permit for it.

        It raises a FailedAttempt or a RetryableFailure if the server cannot say.
        """
        if (ignores := self.ignores_constraints.get(target.route)) is None:
            ignores = await self._asked(call, target, self.checks.ignores_constraints(target))
            self.ignores_constraints[target.route] = ignores
        return ignores

    async def _asked(self, call: InferenceCall, target: Target, check: Awaitable[bool]) -> bool:
        epoch, incidents = self.breaker.epoch, self.incidents
        try:
            return await self._watched(call, target, check)
        except errors.InferenceError as error:
            raise FailedAttempt(error, target, b"", epoch, incidents, time.monotonic(), 0) from None

    async def _watched(self, call: InferenceCall, target: Target, check: Awaitable[T]) -> T:
        """Wait for a check as if it were a request, so that the call moves on if the server turns out to hang."""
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
        """Send one request. If it raises FailedAttempt, release the permit and then pass that to `judge`."""
        body = {**call.body, "model": target.model}
        if not has_tenants_salt(body):
            return await self._post_observed(target, call, encoded(target.route, body), queued_seconds)
        if not self._refuses_salts.get(target.route):
            try:
                return await self._post_observed(target, call, encoded(target.route, body), queued_seconds)
            except FailedAttempt as failure:
                if not await self._is_for_its_salt(failure, call):
                    raise
        del body[SALT]
        return await self._post_observed(target, call, encoded(target.route, body), queued_seconds)

    async def _is_for_its_salt(self, failure: FailedAttempt, call: InferenceCall) -> bool:
        """Return whether the server refuses salts. A canary decides, since a tenant could fake the error's text."""
        error, target = failure.error, failure.target
        if (refuses := self._refuses_salts.get(target.route)) is False or error.status not in (400, 422):
            return False
        refuses = refuses or await self._asked(call, target, self.checks.refuses_salts(target))
        self._refuses_salts[target.route] = refuses
        if refuses:
            self._throttled_log.warn(
                f"Inference server at {self.url} takes no {SALT} at {target.route.path}, so tenants share any cache."
            )
        return refuses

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
                used = target.route.usage(answer)
                tokens = used[:2]
                seconds = time.monotonic() - request.sent_at
                self._context.prefill_times.note(request, tokens[0], seconds)
                use = RequestUsage(
                    tokens if any(tokens) else None, seconds, model=target.model, cached_tokens=used.cached_tokens
                )
                if not use.tokens:
                    use = use._replace(estimated_output=-(-target.route.written_characters(answer) // BYTES_A_TOKEN))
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
