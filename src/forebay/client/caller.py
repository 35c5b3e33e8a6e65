"""Making a call that waits for its own answer, and recording it."""

import asyncio
from typing import Any

from forebay.client.attempts import Attempts, WaitPolicy
from forebay.client.order import InferenceCall
from forebay.client.recorder import Recorder
from forebay.client.servers import ServerPool
from forebay.errors import ConfigurationError, InferenceError


class Retrier:
    """Belongs to the event loop of its servers."""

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
