"""The right to send a request. A worker's gate asks the queue; a client that is used alone has its own limits."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from forebay.client.order import InferenceCall
from forebay.client.routing import Router


class Gate(Protocol):
    router: Router

    @property
    def is_contended(self) -> bool:
        """Whether a permit that is held may be keeping a request waiting."""

    @property
    def is_caller_urgent(self) -> bool:
        """Whether the code that is running does so for critical work."""

    def permit(self, servers: Sequence[str], call: InferenceCall | None) -> AbstractAsyncContextManager[str]:
        """Hold the right to one open request at one of `servers`, and yield which. A canary has no order."""

    def take_queued_seconds(self) -> float:
        """How long the caller waited before it began to run. Only its first request is told."""

    def slot_released(self, *, for_outage: bool) -> AbstractAsyncContextManager[None]:
        """Wraps a wait in which the caller has nothing at any server."""
