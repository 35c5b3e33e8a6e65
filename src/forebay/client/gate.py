"""The right to send a request. A worker's gate asks the queue; a client that is used alone needs no permission."""

from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Protocol


class Gate(Protocol):
    def permit(
        self, servers: Sequence[str], *, for_canary: bool = False, for_suspect: bool = False
    ) -> AbstractAsyncContextManager[str]:
        """Hold the right to one open request at one of `servers`, and yield which."""

    def take_queued_seconds(self) -> float:
        """How long the caller waited before it began to run. Only its first request is told."""

    def resting(self, *, for_outage: bool) -> AbstractAsyncContextManager[None]:
        """Wraps a wait in which the caller has nothing at any server."""


class OpenGate:
    """Lets everything through, to the server with the fewest of this client's requests."""

    def __init__(self) -> None:
        self._open: Counter[str] = Counter()

    @asynccontextmanager
    async def permit(
        self, servers: Sequence[str], *, for_canary: bool = False, for_suspect: bool = False
    ) -> AsyncIterator[str]:
        server = min(servers, key=self._open.__getitem__)
        self._open[server] += 1
        try:
            yield server
        finally:
            self._open[server] -= 1

    def take_queued_seconds(self) -> float:
        return 0

    def resting(self, *, for_outage: bool) -> AbstractAsyncContextManager[None]:
        return nullcontext()
