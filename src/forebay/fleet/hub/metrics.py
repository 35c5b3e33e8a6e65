"""The fleet's series. They come from the heartbeats, so Prometheus needs no way into any cluster."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from forebay.fleet.hub.ledger import Account
from forebay.fleet.hub.metering import this_month
from forebay.fleet.hub.status.resources import Statuses
from forebay.fleet.resources.base import TIERS
from forebay.fleet.resources.cluster import GPU

_NODE = ("cluster", "node")
# Not `namespace` and `endpoint`, which the Prometheus Operator puts on every series.
_ENDPOINT = ("tenant", "inference_endpoint")
SERIES: dict[str, tuple[tuple[str, ...], str]] = {
    "last_pass_timestamp_seconds": ((), "When the operator last finished a pass"),
    "policy_valid": ((), "1 if the Cedar policies can be used"),
    "billing_oldest_age_seconds": ((), "The age of the oldest letter that the billing webhook has not taken"),
    "cluster_up": (("cluster",), "1 while its agent reports"),
    "kueue_workloads": (("cluster", "state"), "Pending and admitted workloads in the fleet's queues"),
    "gpus": (("cluster", "gpu_model", "state"), "Total, healthy and allocated GPUs"),
    "node_up": (_NODE, "1 if the node takes new replicas"),
    "node_gpu_utilization": (_NODE, "From 0 to 1"),
    "node_gpu_memory_used": (_NODE, "From 0 to 1"),
    "node_gpu_temperature_celsius": (_NODE, "The mean of its GPUs"),
    "node_ecc_errors": (_NODE, "Uncorrectable errors since its driver loaded"),
    "endpoint_admitted": (_ENDPOINT, "1 unless its spec is refused"),
    "endpoint_replicas": ((*_ENDPOINT, "state"), "Needed, placed and ready replicas"),
    "endpoint_queue_depth": (_ENDPOINT, "Jobs that wait for its model, in Redis and in its servers"),
    "endpoint_requests_per_second": (_ENDPOINT, "Requests that its servers end"),
    "endpoint_errors_per_second": (_ENDPOINT, "Those that end in an error or are aborted"),
    "endpoint_tokens_per_second": (_ENDPOINT, "Generated tokens"),
    "endpoint_first_token_seconds": (_ENDPOINT, "The mean time to the first token, of late"),
    "endpoint_first_token_target_seconds": (_ENDPOINT, "The target of its timeToFirstToken metric"),
    "quota_gpus": ((*Account._fields, "state"), "GPUs used, and their limit"),
    "month_gpu_hours": (Account._fields, "So far in this month"),
    "month_cost": (Account._fields, "So far in this month"),
    "month_projected_cost": (("tenant",), "At the month's end, if what runs now goes on"),
    "month_budget": (("tenant",), "Its maxMonthlySpend"),
    "budget_alert": (("tenant",), "The highest of its thresholds that it has passed, in percent, or 0"),
}

_Sample = tuple[str, tuple[str, ...], float | None]


class FleetMetrics(Collector):
    def __init__(self) -> None:
        self._samples: list[_Sample] = []

    def update(self, statuses: Statuses, backlog: dict[str, int], *, is_policy_valid: bool) -> None:
        now = statuses.now.timestamp()
        self._samples = [
            ("last_pass_timestamp_seconds", (), now),
            ("policy_valid", (), is_policy_valid),
            (
                "billing_oldest_age_seconds",
                (),
                max((now - each.created_at for each in statuses.ledger.letters), default=0),
            ),
            *_clusters(statuses),
            *_endpoints(statuses, backlog),
            *_tenants(statuses),
        ]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        families = {
            name: GaugeMetricFamily(f"forebay_fleet_{name}", meaning, labels=labels)
            for name, (labels, meaning) in SERIES.items()
        }
        sums: dict[tuple[str, tuple[str, ...]], float] = {}
        for name, labels, value in self._samples:
            if value is not None:
                sums[name, labels] = sums.get((name, labels), 0) + value
        for (name, labels), value in sums.items():
            families[name].add_metric(labels, value)
        yield from families.values()


def _clusters(statuses: Statuses) -> Iterator[_Sample]:
    for name, cluster in statuses.snapshot.cluster.items():
        report = None if name in statuses.ledger.lost else cluster.report
        yield "cluster_up", (name,), report is not None
        if report is None:
            continue
        yield "kueue_workloads", (name, "pending"), report.pending_workloads
        yield "kueue_workloads", (name, "admitted"), report.admitted_workloads
        for node in report.nodes:
            where = name, node.node_name
            yield "node_up", where, not node.problem
            yield "node_gpu_utilization", where, node.avg_utilization
            yield "node_gpu_memory_used", where, node.avg_memory_used
            yield "node_gpu_temperature_celsius", where, node.avg_temperature
            yield "node_ecc_errors", where, node.ecc_errors
            for devices in node.devices:
                model = node.gpu_model if devices.resource == GPU else devices.resource
                for state in ("total", "healthy", "allocated"):
                    yield "gpus", (name, model, state), getattr(devices, state)


def _endpoints(statuses: Statuses, backlog: dict[str, int]) -> Iterator[_Sample]:
    for key, status in statuses.endpoints.items():
        whose, entry = (status.tenant or "", key), statuses.ledger.entries.get(key)
        yield "endpoint_admitted", whose, status.conditions[0].status == "True"
        if entry is None or status.traffic is None:
            continue
        scaling, traffic = entry.spec.scaling, status.traffic
        is_asleep = scaling.scale_to_zero and not backlog.get(key)
        yield "endpoint_replicas", (*whose, "needed"), 0 if is_asleep else scaling.needed
        yield "endpoint_replicas", (*whose, "placed"), status.total_replicas
        yield "endpoint_replicas", (*whose, "ready"), status.ready_replicas
        yield "endpoint_queue_depth", whose, traffic.waiting + backlog.get(key, 0)
        for name in ("requests_per_second", "errors_per_second", "tokens_per_second", "first_token_seconds"):
            yield f"endpoint_{name}", whose, getattr(traffic, name)
        for metric in scaling.metrics:
            if metric.type == "timeToFirstToken":
                yield "endpoint_first_token_target_seconds", whose, metric.number


def _tenants(statuses: Statuses) -> Iterator[_Sample]:
    for charge in this_month(statuses.ledger, statuses.now):
        yield "month_gpu_hours", charge.account, charge.gpu_hours
        yield "month_cost", charge.account, charge.cost
    for name, quota in statuses.snapshot.tenant.items():
        yield "month_projected_cost", (name,), statuses.projected[name]
        if quota.budget:
            passed = quota.budget.passed_at(statuses.spend[name])
            yield "month_budget", (name,), float(quota.budget.max_monthly_spend)
            yield "budget_alert", (name,), max((each.percent for each in passed), default=0)
        for account in (Account(name, pool.pool_ref, tier) for pool in quota.pools for tier in TIERS):
            if limit := quota.limit(account.pool, account.tier):
                yield "quota_gpus", (*account, "limit"), limit
                yield "quota_gpus", (*account, "used"), statuses.used[account]
