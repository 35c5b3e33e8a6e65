"""Making a call that waits for its own answer, and recording it."""

import asyncio
from typing import Any

from forebay.client.attempts import Attempts, Policy
from forebay.client.order import Order
from forebay.client.recorder import Recorder
from forebay.client.servers import Servers
from forebay.errors import ConfigurationError, InferenceError


class Caller:
    """Belongs to the event loop of its servers."""

    def __init__(self, servers: Servers) -> None:
        self.servers = servers
        self.recorder = Recorder(servers.settings.record) if servers.settings.record.path else None
        self._policy = Policy.FAIL_NOW if servers.is_direct else Policy.WAIT_HERE

    @property
    def is_closed(self) -> bool:
        return self.servers.is_closed

    async def call(self, order: Order, policy: Policy | None = None) -> dict[str, Any]:
        order.is_urgent |= self.servers.gate.is_caller_urgent
        attempts = Attempts(self.servers, order, policy or self._policy)
        try:
            if self.recorder:
                return await self.recorder.record(order, attempts.answer)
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
