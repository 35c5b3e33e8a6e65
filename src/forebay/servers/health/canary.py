"""The canary: a one-token request that tells a bad job from a bad server. vLLM answers 500 to both."""

import asyncio
import enum
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from forebay.errors import InferenceError, InternalError, ServerOverloaded
from forebay.protocol.errors import error_from_reply
from forebay.protocol.requests import SALT, Body
from forebay.protocol.routes import Route
from forebay.protocol.server_metrics import parse_metrics
from forebay.servers.http import ServerConnection, encoded

_LOOK_SECONDS = 10
"""How often a queued canary looks for progress."""
_LEAST_PATIENCE_SECONDS = 60


T = TypeVar("T")

_MOST_TARGETS = 64


class CanaryResult(enum.Enum):
    HEALTHY = enum.auto()
    BUSY = enum.auto()
    """The server is alive but turned the canary away, which says nothing about the job."""
    UNHEALTHY = enum.auto()


class Target(NamedTuple):
    route: Route
    model: str


class Canary:
    def __init__(self, connection: ServerConnection, request_timeout: float) -> None:
        self._connection = connection
        self._request_timeout = request_timeout
        self._look_seconds = min(_LOOK_SECONDS, request_timeout / 4)
        self.answers = 0
        """How many requests the server has answered. This shows progress without any metrics."""
        self.complaint: str | None = None
        """Why the last canary failed. Unlike a job's error, it can hold no one's prompt."""

    async def send(self, targets: Iterable[Target]) -> CanaryResult:
        """Send a canary to each target until one suits the server. An embedding server cannot chat, for example."""
        for target in targets:
            if verdict := await self._try(target):
                return verdict
        # It refuses every canary as a bad request, and so it is at least awake.
        return CanaryResult.HEALTHY

    async def is_refused(self, target: Target) -> bool:
        """Return whether the server fails even the smallest request for this route and model."""
        return await self._try(target) in (None, CanaryResult.UNHEALTHY)

    async def ignores_constraints(self, target: Target) -> bool:
        """Return whether the server accepts a nonsense constraint. One that reads `structured_outputs` refuses it."""
        return await self._accepts(target, {"structured_outputs": {"choice": 0}})

    async def refuses_salts(self, target: Target) -> bool:
        """Return whether a `cache_salt` is all that makes the server refuse the smallest request."""
        return not await self._accepts(target, {SALT: "a"}) and await self._try(target) is CanaryResult.HEALTHY

    async def _accepts(self, target: Target, fields: Body) -> bool:
        """Return whether the smallest request is answered with these fields. It raises for any error but a 400 or
        422."""
        content = encoded(target.route, {"model": target.model, **target.route.canary, **fields})
        reply = await self._connection.send(
            target.route.path, content, self._request_timeout, setting="request_timeout_seconds"
        )
        if reply.status_code not in (200, 400, 422):
            raise error_from_reply(reply.status_code, self._connection.without_key(reply.content))
        return reply.status_code == 200

    async def _try(self, target: Target) -> CanaryResult | None:
        content = encoded(target.route, {"model": target.model, **target.route.canary})
        request = asyncio.create_task(self._connection.send(target.route.path, content, None))
        try:
            if verdict := await self._judge_while_queued(request):
                return verdict
            reply = request.result()
        except InferenceError as failure:
            self.complaint = failure.message
            return CanaryResult.UNHEALTHY
        finally:
            request.cancel()
            await asyncio.gather(request, return_exceptions=True)

        status = reply.status_code
        if status == 200:
            is_answer = target.route.decode(reply.content) is not None
            self.complaint = None if is_answer else "Even a one-token request gets a reply that is no answer"
            return CanaryResult.HEALTHY if is_answer else CanaryResult.UNHEALTHY
        error = error_from_reply(
            status, self._connection.without_key(reply.content), has_retry_after="retry-after" in reply.headers
        )
        self.complaint = f"Even a one-token request gets status {status}: {error.message[:200]}"
        if isinstance(error, ServerOverloaded):
            return CanaryResult.BUSY
        return None if status in (400, 404, 405, 422, 501) else CanaryResult.UNHEALTHY

    async def _judge_while_queued(self, request: asyncio.Task[object]) -> CanaryResult | None:
        """Wait for the reply and return None, or judge the server by its progress if none comes.

        Reading one long prompt can hold every counter still, so that is a hang only after `request_timeout_seconds`.
        """
        started = moved_at = time.monotonic()
        answers, counters = self.answers, None
        while not (await asyncio.wait([request], timeout=self._look_seconds))[0]:
            latest = await self._engine_counters()
            now = time.monotonic()
            if self.answers != answers or (latest and counters and latest != counters):
                moved_at = now
            answers, counters = self.answers, latest or counters
            if request.done():
                break
            if now - moved_at >= self._request_timeout:
                return CanaryResult.UNHEALTHY
            if moved_at == now and now - started > max(self._request_timeout, _LEAST_PATIENCE_SECONDS):
                return CanaryResult.HEALTHY
        return None

    async def _engine_counters(self) -> list[float]:
        try:
            reply = await self._connection.send("/metrics", None, min(self._request_timeout, _LOOK_SECONDS))
        except InferenceError:
            return []
        metrics = parse_metrics(reply.content)
        return [count for count in (metrics.prompt_tokens, metrics.generated_tokens) if count is not None]


class SingleFlight(Generic[T]):
    """Runs one check at a time. Each caller gets the result of a run that started after it asked."""

    def __init__(self, check: Callable[[], Awaitable[T]]) -> None:
        self._check = check
        self._running: asyncio.Task[T] | None = None
        self._next: asyncio.Task[T] | None = None

    async def result(self) -> T:
        if self._next is None:
            self._next = asyncio.create_task(self._run_after(self._running))
        # Shielded, so that one caller's cancellation does not take the result from the others.
        return await asyncio.shield(self._next)

    def cancel(self) -> None:
        for task in (self._running, self._next):
            if task:
                task.cancel()

    async def _run_after(self, previous: asyncio.Task[T] | None) -> T:
        if previous:
            await asyncio.wait([previous])
        self._running, self._next = self._next, None
        return await self._check()


class TargetChecks:
    def __init__(self, canary: Canary, permit: Callable[[], AbstractAsyncContextManager[object]]) -> None:
        self._canary = canary
        self._permit = permit
        self._refusals: dict[Target, SingleFlight[bool]] = {}
        self._running: dict[str, asyncio.Task[bool]] = {}

    async def is_refused(self, target: Target) -> bool:
        """Return whether the server fails even the smallest request. The canary takes a permit of its own."""
        if target not in self._refusals:
            if len(self._refusals) >= _MOST_TARGETS:
                del self._refusals[next(iter(self._refusals))]
            self._refusals[target] = SingleFlight(partial(self._try, target))
        return await self._refusals[target].result()

    async def ignores_constraints(self, target: Target) -> bool:
        """Return whether the server ignores `structured_outputs`. The caller holds a permit for it."""
        return await self._shared(f"constraints {target.route.name}", partial(self._try_constraint, target))

    async def refuses_salts(self, target: Target) -> bool:
        """Return whether the server refuses a `cache_salt`. The caller holds a permit for it."""
        return await self._shared(f"salts {target.route.name}", partial(self._canary.refuses_salts, target))

    async def _shared(self, name: str, check: Callable[[], Coroutine[Any, Any, bool]]) -> bool:
        if name not in self._running or self._running[name].done():
            self._running[name] = asyncio.create_task(check())
            # All its callers may have left by the time that it fails, and asyncio would log that.
            self._running[name].add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._running[name])

    def cancel(self) -> None:
        for task in self._running.values():
            task.cancel()
        for check in self._refusals.values():
            check.cancel()

    async def _try(self, target: Target) -> bool:
        async with self._permit():
            return await self._canary.is_refused(target)

    async def _try_constraint(self, target: Target) -> bool:
        try:
            return await self._canary.ignores_constraints(target)
        except InternalError:
            # A server that stumbles over the field, and answers without it, has read it.
            if await self._canary.is_refused(target):
                raise
            return False
