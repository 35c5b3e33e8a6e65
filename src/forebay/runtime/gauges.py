"""The series that are read when Prometheus asks: the state of the queue and of each server."""

from collections.abc import Callable, Iterator

from prometheus_client.metrics_core import GaugeMetricFamily as Gauge
from prometheus_client.registry import Collector

from forebay.client.gauges import server_gauges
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
        yield from server_gauges(servers)
