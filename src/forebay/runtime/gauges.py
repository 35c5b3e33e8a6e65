"""The series that are read when Prometheus asks: the state of the queue and of each server."""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client.metrics_core import GaugeMetricFamily as Gauge
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from forebay.client.gauges import server_gauges
from forebay.queue.calls import Demand
from forebay.queue.stock import Levels
from forebay.runtime.engine import Engine
from forebay.runtime.level_gauges import LevelGauges
from forebay.telemetry.metrics import Metrics


class Gauges(Collector):
    """The two readers give None when Redis does not answer."""

    def __init__(
        self,
        metrics: Metrics,
        read_demand: Callable[[], Demand | None],
        read_levels: Callable[[Sequence[str]], Levels | None],
    ) -> None:
        self._metrics = metrics
        self._read_demand = read_demand
        self._read_levels = read_levels

    def collect(self) -> Iterator[Metric]:
        demand = self._read_demand()
        yield from self._queue(demand)
        yield from self._servers()
        if demand and (engine := Engine.running):
            servers = engine.dispatcher.servers
            if levels := self._read_levels([server.url for server in servers.all]):
                yield from LevelGauges(levels, servers, self._metrics).collect()

    def _queue(self, demand: Demand | None) -> Iterator[Gauge]:
        """Every worker reports the same figures here, so take their max and not their sum."""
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
