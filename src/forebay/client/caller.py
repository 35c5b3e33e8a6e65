"""A whole call: attempts, and the waits between them."""

import asyncio
from dataclasses import dataclass
from typing import Any

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, stop_after_attempt

from forebay.client.retry import Setback, wait_after
from forebay.client.servers import NoServer, Servers
from forebay.protocol.requests import Body
from forebay.protocol.routes import Route


@dataclass
class _Request:
    route: Route
    body: Body
    deaths: int = 0


class Caller:
    """Belongs to the event loop of its servers."""

    def __init__(self, servers: Servers, *, waits_out_outages: bool) -> None:
        self.servers = servers
        self._attempt = self._attempt_when_ready if waits_out_outages else self._attempt_now
        self._waits = servers.settings.retry.waits

    async def call(self, route: Route, body: Body) -> dict[str, Any]:
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(Setback),
            stop=stop_after_attempt(len(self._waits) + 1),
            wait=self._wait,
            sleep=self._rest,
            reraise=True,
        )
        try:
            return await retrying(self._attempt, _Request(route, body))
        except Setback as setback:
            raise setback.error from None

    async def _attempt_when_ready(self, request: _Request) -> dict[str, Any]:
        """Only a setback that spends an attempt gets out."""
        while True:
            try:
                return await self.servers.attempt(request.route, request.body, request.deaths)
            except Setback as setback:
                if setback.spends_attempt:
                    raise
                pause = setback.retry_after
                request.deaths += setback.server_died
            async with self.servers.gate.resting(for_outage=True):
                await asyncio.sleep(pause)
                await self.servers.until_ready(request.route, request.body.get("model"))

    async def _attempt_now(self, request: _Request) -> dict[str, Any]:
        """With no queue to wait in, every setback spends an attempt, and an open breaker fails at once."""
        try:
            return await self.servers.attempt(request.route, request.body)
        except Setback as setback:
            if isinstance(setback, NoServer) and not setback.error.retryable:
                raise setback.error from None
            raise Setback(setback.error, spends_attempt=True, retry_after=setback.retry_after) from None

    def _wait(self, state: RetryCallState) -> float:
        setback = state.outcome.exception() if state.outcome else None
        assert isinstance(setback, Setback)
        return wait_after(setback, state.attempt_number - 1, self._waits) or 0

    async def _rest(self, seconds: float) -> None:
        async with self.servers.gate.resting(for_outage=False):
            await asyncio.sleep(seconds)
