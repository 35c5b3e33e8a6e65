"""The attempts at one request, and the waits between them. Jobs, tasks, the client and the gateway all use this."""

import asyncio
import enum
from typing import Any

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type

from forebay.errors import ConfigurationError, InferenceError, ServerOverloaded, ServerUnreachable
from forebay.servers.call import InferenceCall, Postponed, RetryableFailure, ServerInDoubt, wait_after
from forebay.servers.pool import ServerPool
from forebay.servers.readiness import NoServer
from forebay.servers.recorder import Recorder
from forebay.system.aio import wait_at_most

_MOST_FREE_MOVES = 3
"""How often a request may move on for free after failures that it may have caused, lest it bring down every server."""


class WaitPolicy(enum.Enum):
    """Says what a request does when no server can take it."""

    WAIT_IN_REDIS = enum.auto()
    """It raises `Postponed`, and its job returns to the queue."""
    WAIT_HERE = enum.auto()
    """It waits inside the call for as long as that takes."""
    FAIL_NOW = enum.auto()
    """It has no queue to wait in, so it spends a retry or fails."""


class Attempts:
    """Sends one request until it is answered, has failed for good, or is postponed."""

    def __init__(self, servers: ServerPool, call: InferenceCall, policy: WaitPolicy) -> None:
        self._servers = servers
        self._call = call
        self._policy = policy
        self._free_moves = 0
        self._is_outage = False

    async def answer(self) -> dict[str, Any]:
        # Most requests need one attempt, and setting tenacity up would add a tenth to their cost.
        try:
            return await self._servers.attempt(self._call)
        except RetryableFailure as retryable:
            seconds = self._seconds_after(retryable)
        await self._wait(seconds)
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(RetryableFailure), wait=self._next_wait, sleep=self._wait
        )
        return await retrying(self._servers.attempt, self._call)

    def _next_wait(self, state: RetryCallState) -> float:
        retryable = state.outcome.exception() if state.outcome else None
        assert isinstance(retryable, RetryableFailure)
        return self._seconds_after(retryable)

    def _seconds_after(self, retryable: RetryableFailure) -> float:
        """Return the wait before the next attempt, or raise if there is to be none in this call."""
        call, error = self._call, retryable.error
        if call.is_past_retrying or self._servers.is_closed:
            raise error from None
        has_another = self._servers.has_another_for(call)
        self._is_outage = False
        needs_only_a_peer = isinstance(retryable, ServerInDoubt) or isinstance(error, ServerOverloaded)
        if needs_only_a_peer and has_another and not call.first_chunk_at:
            return 0
        if self._policy is WaitPolicy.FAIL_NOW:
            if self._may_move_for_free(retryable) and has_another:
                return 0
            # A 404 that is a setback comes from a server that is starting or changing, and so may pass.
            if not error.retryable and error.status != 404:
                raise error from None
            retryable = RetryableFailure(error, spends_attempt=True, retry_after=retryable.retry_after)

        seconds = wait_after(retryable, call.attempts, self._servers.settings.retry.waits)
        if seconds is None:
            raise error from None
        # The waits are for a server to recover, and another one needs none. A second answer needs a new run.
        moves_at_once = retryable.spends_attempt and has_another and not call.first_chunk_at
        if self._policy is WaitPolicy.WAIT_IN_REDIS and not moves_at_once:
            raise Postponed(retryable, seconds) from None

        call.attempts += retryable.spends_attempt
        call.deaths += retryable.server_died
        self._is_outage = not retryable.spends_attempt
        if retryable.spends_attempt:
            # A server's own message can quote the prompt.
            cause = error.message if error.status is None else repr(error)
            self._servers.throttled_log.warn(f"Requests fail, and are sent again by retry.waits: {cause}")
        return 0 if has_another else seconds

    def _may_move_for_free(self, retryable: RetryableFailure) -> bool:
        was_never_run = isinstance(retryable, NoServer) or isinstance(
            retryable.error, ServerUnreachable | ServerOverloaded
        )
        self._free_moves += not was_never_run
        return not retryable.spends_attempt and self._free_moves <= _MOST_FREE_MOVES

    async def _wait(self, seconds: float) -> None:
        servers, call = self._servers, self._call
        if self._is_outage:
            async with servers.gate.slot_released(for_outage=True):
                await asyncio.sleep(seconds)
                await servers.until_ready(call)
        elif seconds:
            # The wait is for a server to recover, so it ends as soon as another is ready.
            async with servers.gate.slot_released(for_outage=False):
                await wait_at_most(seconds, servers.until_another_for(call))


class Retrier:
    """Runs each call's attempts under one policy, and records it if asked. It belongs to its servers' loop."""

    def __init__(self, servers: ServerPool) -> None:
        self.servers = servers
        self.recorder = Recorder(servers.settings.record) if servers.settings.record.path else None
        self._policy = WaitPolicy.FAIL_NOW if servers.is_direct else WaitPolicy.WAIT_HERE

    @property
    def is_closed(self) -> bool:
        return self.servers.is_closed

    async def call(self, call: InferenceCall, policy: WaitPolicy | None = None) -> dict[str, Any]:
        call.is_urgent |= self.servers.gate.is_caller_urgent
        attempts = Attempts(self.servers, call, policy or self._policy)
        try:
            if self.recorder:
                return await self.recorder.record(call, attempts.answer)
            return await attempts.answer()
        except (InferenceError, asyncio.CancelledError):
            # Closing cuts connections, and cancels the checks that calls wait for.
            if self.is_closed and (task := asyncio.current_task()) and not task.cancelling():
                raise ConfigurationError("The client was closed during the call") from None
            raise

    async def close(self) -> None:
        await self.servers.close()
        if self.recorder:
            self.recorder.close()
