"""A whole call: attempts, and the waits between them."""

import asyncio
from contextlib import suppress
from typing import Any

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, stop_after_attempt

from forebay.client.notices import Notices
from forebay.client.order import Order
from forebay.client.recorder import Recorder
from forebay.client.retry import Setback, wait_after
from forebay.client.servers import NoServer, Servers
from forebay.errors import ConfigurationError, InferenceError, ServerOverloaded, ServerUnreachable

_MOST_FREE_MOVES = 3
"""After failures that the request itself may have caused, so that one request cannot bring down a whole fleet."""


class Caller:
    """Belongs to the event loop of its servers."""

    def __init__(self, servers: Servers) -> None:
        self.servers = servers
        self.recorder = Recorder(servers.settings.record) if servers.settings.record.path else None
        self._attempt = self._attempt_now if servers.is_direct else self._attempt_when_ready
        self._waits = servers.settings.retry.waits
        self.is_closed = False
        self._notices = Notices()

    async def call(self, order: Order) -> dict[str, Any]:
        try:
            return await (self.recorder.record(order, self._call) if self.recorder else self._call(order))
        except (InferenceError, asyncio.CancelledError):
            # Closing cuts connections, and cancels the checks that calls wait for.
            if self.is_closed and (task := asyncio.current_task()) and not task.cancelling():
                raise ConfigurationError("The client was closed during the call") from None
            raise

    async def close(self) -> None:
        self.is_closed = True
        await self.servers.close()
        if self.recorder:
            self.recorder.close()

    async def _call(self, order: Order) -> dict[str, Any]:
        # Most calls need one attempt, and tenacity would add a tenth to their cost.
        try:
            return await self._attempt(order)
        except Setback as setback:
            first = [setback]

        async def attempt() -> dict[str, Any]:
            if first:
                raise first.pop()
            return await self._attempt(order)

        retrying = AsyncRetrying(
            retry=retry_if_exception_type(Setback),
            stop=stop_after_attempt(len(self._waits) + 1),
            wait=self._wait,
            sleep=lambda seconds: self._rest(seconds, order),
            reraise=True,
        )
        try:
            return await retrying(attempt)
        except Setback as setback:
            raise setback.error from None

    async def _attempt_when_ready(self, order: Order) -> dict[str, Any]:
        """Only a setback that spends an attempt gets out."""
        while True:
            try:
                return await self.servers.attempt(order)
            except Setback as setback:
                if order.is_past_retrying:
                    raise setback.error from None
                if setback.spends_attempt:
                    raise
                pause = 0 if self.servers.has_another_for(order) else setback.retry_after
                order.deaths += setback.server_died
            async with self.servers.gate.resting(for_outage=True):
                await asyncio.sleep(pause)
                await self.servers.until_ready(order.route, order.model)

    async def _attempt_now(self, order: Order) -> dict[str, Any]:
        """With no queue to wait in, a setback spends an attempt unless another server can take the request."""
        moves = 0
        while True:
            try:
                return await self.servers.attempt(order)
            except Setback as caught:
                setback = caught
            error = setback.error
            if order.is_past_retrying or self.is_closed:
                raise error
            moves += not (isinstance(setback, NoServer) or isinstance(error, ServerUnreachable | ServerOverloaded))
            if not setback.spends_attempt and moves <= _MOST_FREE_MOVES and self.servers.has_another_for(order):
                continue
            # A 404 that is a setback comes from a server that is starting or changing, and so may pass.
            if not error.retryable and error.status != 404:
                raise error
            raise Setback(error, spends_attempt=True, retry_after=setback.retry_after)

    def _wait(self, state: RetryCallState) -> float:
        setback = state.outcome.exception() if state.outcome else None
        assert isinstance(setback, Setback)
        if state.attempt_number <= len(self._waits):
            # A server's own message can quote the prompt.
            cause = setback.error.message if setback.error.status is None else repr(setback.error)
            self._notices.warn(f"Requests fail, and are sent again by retry.waits: {cause}")
        return wait_after(setback, state.attempt_number - 1, self._waits) or 0

    async def _rest(self, seconds: float, order: Order) -> None:
        """The wait is for a server to recover, so it ends as soon as another is ready."""
        async with self.servers.gate.resting(for_outage=False):
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self.servers.until_another_for(order)
