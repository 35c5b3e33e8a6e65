"""The attempts at one request, and the waits between them. Jobs, tasks, the client and the gateway all use this."""

import asyncio
import enum
from contextlib import suppress
from typing import Any

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type

from forebay.client.order import Order
from forebay.client.readiness import NoServer
from forebay.client.retry import Doubted, Setback, wait_after
from forebay.client.servers import Servers
from forebay.errors import ServerOverloaded, ServerUnreachable

_MOST_FREE_MOVES = 3
"""After failures that the request itself may have caused, so that one request cannot bring down a whole fleet."""


class Policy(enum.Enum):
    """Says what a request does when no server can take it."""

    WAIT_IN_REDIS = enum.auto()
    """It raises `Postponed`, and its job returns to the queue."""
    WAIT_HERE = enum.auto()
    """It waits inside the call for as long as that takes."""
    FAIL_NOW = enum.auto()
    """It has no queue to wait in, so it spends a retry or fails."""


class Postponed(Exception):
    """The request is to be sent again after `seconds`, by a new run of its job."""

    def __init__(self, setback: Setback, seconds: float) -> None:
        super().__init__(setback.error)
        self.setback = setback
        self.seconds = seconds


class Attempts:
    """Sends one request until it is answered, has failed for good, or is postponed."""

    def __init__(self, servers: Servers, order: Order, policy: Policy) -> None:
        self._servers = servers
        self._order = order
        self._policy = policy
        self._free_moves = 0
        self._is_outage = False

    async def answer(self) -> dict[str, Any]:
        # Most requests need one attempt, and setting tenacity up would add a tenth to their cost.
        try:
            return await self._servers.attempt(self._order)
        except Setback as setback:
            seconds = self._seconds_after(setback)
        await self._wait(seconds)
        retrying = AsyncRetrying(retry=retry_if_exception_type(Setback), wait=self._next_wait, sleep=self._wait)
        return await retrying(self._servers.attempt, self._order)

    def _next_wait(self, state: RetryCallState) -> float:
        setback = state.outcome.exception() if state.outcome else None
        assert isinstance(setback, Setback)
        return self._seconds_after(setback)

    def _seconds_after(self, setback: Setback) -> float:
        """Return the wait before the next attempt, or raise if there is to be none in this call."""
        order, error = self._order, setback.error
        if order.is_past_retrying or self._servers.is_closed:
            raise error from None
        has_another = self._servers.has_another_for(order)
        self._is_outage = False
        needs_only_a_peer = isinstance(setback, Doubted) or isinstance(error, ServerOverloaded)
        if needs_only_a_peer and has_another and not order.first_chunk_at:
            return 0
        if self._policy is Policy.FAIL_NOW:
            if self._may_move_for_free(setback) and has_another:
                return 0
            # A 404 that is a setback comes from a server that is starting or changing, and so may pass.
            if not error.retryable and error.status != 404:
                raise error from None
            setback = Setback(error, spends_attempt=True, retry_after=setback.retry_after)

        seconds = wait_after(setback, order.attempts, self._servers.settings.retry.waits)
        if seconds is None:
            raise error from None
        # The waits are for a server to recover, and another one needs none. A second answer needs a new run.
        moves_at_once = setback.spends_attempt and has_another and not order.first_chunk_at
        if self._policy is Policy.WAIT_IN_REDIS and not moves_at_once:
            raise Postponed(setback, seconds) from None

        order.attempts += setback.spends_attempt
        order.deaths += setback.server_died
        self._is_outage = not setback.spends_attempt
        if setback.spends_attempt:
            # A server's own message can quote the prompt.
            cause = error.message if error.status is None else repr(error)
            self._servers.notices.warn(f"Requests fail, and are sent again by retry.waits: {cause}")
        return 0 if has_another else seconds

    def _may_move_for_free(self, setback: Setback) -> bool:
        was_never_run = isinstance(setback, NoServer) or isinstance(setback.error, ServerUnreachable | ServerOverloaded)
        self._free_moves += not was_never_run
        return not setback.spends_attempt and self._free_moves <= _MOST_FREE_MOVES

    async def _wait(self, seconds: float) -> None:
        servers, order = self._servers, self._order
        if self._is_outage:
            async with servers.gate.resting(for_outage=True):
                await asyncio.sleep(seconds)
                await servers.until_ready(order)
        elif seconds:
            # The wait is for a server to recover, so it ends as soon as another is ready.
            async with servers.gate.resting(for_outage=False):
                with suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await servers.until_another_for(order)
