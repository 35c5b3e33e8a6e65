"""The series about each server that are read when Prometheus asks."""

from collections.abc import Iterable, Iterator, Sequence

from prometheus_client.metrics_core import GaugeMetricFamily as Gauge
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from forebay.servers.pool import ServerPool
from forebay.servers.server import Server
from forebay.telemetry.metrics import RequestMetrics


class ClientCollector(Collector):
    """Collects the series of a client that is used alone, for a registry that the user gives."""

    def __init__(self, servers: ServerPool, metrics: RequestMetrics) -> None:
        self._servers = servers
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        yield from self._metrics.registry.collect()
        yield from server_gauges(self._servers.all)

    describe = collect


def server_gauges(servers: Sequence[Server]) -> Iterator[Gauge]:
    yield Gauge("forebay_servers_ready", "Servers that can take a request", sum(s.is_ready for s in servers))
    breaker = Gauge("circuit_breaker_state", "0 closed, 1 half open, 2 open", labels=["server"])
    pool = Gauge("vllm_connection_pool_size", "This process's connections that carry a request", labels=["server"])
    waiting = Gauge("vllm_queue_depth", "Requests that wait inside the server", labels=["server"])
    cache = Gauge("vllm_server_kv_cache_utilization", "The share of its KV cache in use", labels=["server"])
    for server in servers:
        breaker.add_metric([server.url], server.breaker.state_number)
        pool.add_metric([server.url], server.open_requests)
        if (load := server.load) and load.waiting is not None:
            waiting.add_metric([server.url], load.waiting)
            cache.add_metric([server.url], load.kv_cache_use or 0)
    yield from (breaker, pool, waiting, cache)
