"""Counting waits and tokens, and naming a request's model for the metrics."""

from collections.abc import Callable
from contextlib import suppress

from forebay.client.servers import ServerPool
from forebay.errors import InvalidModel
from forebay.protocol.routes import ROUTES
from forebay.queue.records import Lease
from forebay.telemetry.metrics import Metrics

NO_MODEL = "none"
"""For a user's task, as against the requests that it makes."""


class PermitMetrics:
    def __init__(self, metrics: Metrics | None, servers: Callable[[], ServerPool]) -> None:
        self._metrics = metrics
        self._servers = servers

    def count_lease(self, lease: Lease) -> None:
        """A job that comes back after a failed attempt has been counted."""
        if self._metrics and not (lease.need.is_always_met or lease.attempts):
            labels = model_labels(self._servers(), lease.need.kind, lease.need.name)
            self._metrics.count_wait(lease.lane, *labels, lease.waited_seconds, is_bypass=lease.is_bypass)

    def count_wait(self, lane: str, model: str, seconds: float, *, is_bypass: bool) -> None:
        if self._metrics:
            self._metrics.count_wait(
                lane, *model_labels(self._servers(), "permit", model), seconds, is_bypass=is_bypass
            )

    def count_tokens(self, tenant: str, tokens: tuple[int, int]) -> None:
        if self._metrics:
            self._metrics.count_tokens(tenant, tokens)


def model_labels(servers: ServerPool, kind: str, requested: str) -> tuple[str, str]:
    """The name that was asked for, and the model or adapter that it comes to. Safe to call from any thread."""
    if kind == "other":
        return kind, kind
    if kind not in ROUTES and kind != "permit":
        return NO_MODEL, NO_MODEL
    for route in [ROUTES[kind]] if kind in ROUTES else ROUTES.values():
        with suppress(InvalidModel):
            target = servers.place(route, requested).model or "unknown"
            return requested or servers.settings.model or target, target
    # Anyone can send any name.
    return "unknown", "unknown"
