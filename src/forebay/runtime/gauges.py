"""The series that are read when Prometheus asks: the state of the queue and of each server."""

from collections.abc import Callable, Iterator

from prometheus_client.metrics_core import GaugeMetricFamily as Gauge
from prometheus_client.registry import Collector

from forebay.queue.calls import Demand
from forebay.runtime.engine import Engine


class Gauges(Collector):
    """`read_demand` gives None when Redis does not answer."""

    def __init__(self, read_demand: Callable[[], Demand | None]) -> None:
        self._read_demand = read_demand

    def collect(self) -> Iterator[Gauge]:
        yield from self._queue()
        yield from self._servers()

    def _queue(self) -> Iterator[Gauge]:
        """Every worker reports the same figures here, so take their max and not their sum."""
        demand = self._read_demand()
        yield Gauge("forebay_redis_up", "Whether Redis answered this scrape", demand is not None)
        if demand is None:
            return
        yield Gauge("forebay_demand", "Jobs in an inbox, waiting or leased, and batches' unread rows", demand.total)
        depth = Gauge("forebay_queue_depth", "Jobs in the inbox or waiting", labels=["queue"])
        age = Gauge("forebay_queue_oldest_age_seconds", "The longest wait among waiting jobs", labels=["queue"])
        for name, queue in demand.queues.items():
            depth.add_metric([name], queue.depth)
            age.add_metric([name], queue.oldest_seconds)
        yield from (depth, age)

    def _servers(self) -> Iterator[Gauge]:
        engine = Engine.running
        servers = engine.dispatcher.servers.all if engine else []
        yield Gauge("forebay_jobs_held", "Jobs that this worker holds", len(engine.dispatcher.held) if engine else 0)
        yield Gauge("forebay_servers_ready", "Servers that can take a request", sum(s.is_ready for s in servers))
        breaker = Gauge("circuit_breaker_state", "0 closed, 1 half open, 2 open", labels=["server"])
        pool = Gauge("vllm_connection_pool_size", "This worker's connections that carry a request", labels=["server"])
        waiting = Gauge("vllm_queue_depth", "Requests that wait inside the server", labels=["server"])
        cache = Gauge("vllm_server_kv_cache_utilization", "The share of its KV cache in use", labels=["server"])
        for server in servers:
            breaker.add_metric([server.url], server.breaker.state_number)
            pool.add_metric([server.url], server.open_requests)
            if load := server.load:
                waiting.add_metric([server.url], load.waiting)
                cache.add_metric([server.url], load.kv_cache_use)
        yield from (breaker, pool, waiting, cache)
