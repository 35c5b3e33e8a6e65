"""The gateway's series. Its live requests count in the same series as a worker's requests."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from prometheus_client import Counter, Histogram
from prometheus_client.metrics_core import GaugeMetricFamily, Metric

from forebay.client.gauges import server_gauges
from forebay.client.servers import ServerPool
from forebay.telemetry.metrics import Metrics

_SECONDS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600)


class GatewayMetrics(Metrics):
    def __init__(self) -> None:
        super().__init__()
        self._replies = Counter(
            "forebay_gateway_requests", "Requests to the gateway", ["method", "route", "status"], registry=self.registry
        )
        self._durations = Histogram(
            "forebay_gateway_request_duration_seconds",
            "To the end of the reply",
            ["method", "route"],
            buckets=_SECONDS,
            registry=self.registry,
        )

    def count_request(self, *facts: Any, **named: Any) -> None:
        """Once the reply, for which someone waits, has gone out."""
        asyncio.get_running_loop().call_soon(partial(super().count_request, *facts, **named))

    def count_reply(self, method: str, route: str, status: int, seconds: float) -> None:
        self._replies.labels(method, route, status).inc()
        self._durations.labels(method, route).observe(seconds)

    def watch(self, servers: ServerPool, demand: Callable[[], int]) -> None:
        self._servers, self._demand = servers, demand
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("forebay_gateway_demand", "Live requests, open or just turned away", self._demand())
        yield from server_gauges(self._servers.all)
