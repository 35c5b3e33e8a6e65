"""What each resource's status says after a pass."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from typing import Literal

from forebay.fleet.hub.decide import Decision
from forebay.fleet.hub.finalizers import users_of
from forebay.fleet.hub.ledger import Account
from forebay.fleet.hub.metering import projected_by_tenant, spend_by_tenant
from forebay.fleet.hub.snapshot import Snapshot, devices_in
from forebay.fleet.hub.status.conditions import Fact, Subject, conditions_of
from forebay.fleet.hub.status.endpoints import EndpointStatuses
from forebay.fleet.resources.base import TIERS
from forebay.fleet.resources.cache import CacheCopy, CacheStatus, ModelCache
from forebay.fleet.resources.cluster import CacheState, ClusterStatus, GPUCluster
from forebay.fleet.resources.endpoint import EndpointStatus
from forebay.fleet.resources.pool import GPUPool, PoolCluster, PoolStatus
from forebay.fleet.resources.quota import GPUTenantQuota, PoolUsage, QuotaStatus
from forebay.humanize import counted

Status = ClusterStatus | PoolStatus | EndpointStatus | CacheStatus | QuotaStatus
_PROBLEMS_NAMED = 10


class Statuses:
    def __init__(self, snapshot: Snapshot, decision: Decision, now: datetime, logs: set[str]) -> None:
        self.snapshot = snapshot
        self.ledger = decision.ledger
        self.now = now
        self.spend = spend_by_tenant(self.ledger, now)
        self.projected = projected_by_tenant(snapshot, self.ledger, now)
        self.used: Counter[Account] = Counter()
        self._held: Counter[tuple[str, str]] = Counter()
        endpoints = EndpointStatuses(snapshot, decision, now, logs)
        for key, entry in self.ledger.entries.items():
            placed, gpus = endpoints.placed_on(key, entry), entry.spec.resources.gpu_count
            self.used[entry.account] += max(sum(each.replicas for each in placed) * gpus, entry.spec.needed_gpus)
            for each in placed:
                self._held[entry.account.pool, each.cluster] += each.replicas * gpus
        self.endpoints = {endpoint.key: endpoints.of(endpoint) for endpoint in snapshot.endpoints}

    def all(self) -> Iterator[tuple[Subject, Status]]:
        yield from ((each, self.endpoints[each.key]) for each in self.snapshot.endpoints)
        yield from ((each, self._cluster(each)) for each in self.snapshot.clusters)
        yield from ((each, self._pool(each)) for each in self.snapshot.pools)
        yield from ((each, self._quota(each)) for each in self.snapshot.quotas)
        yield from ((each, self._cache(each)) for each in self.snapshot.caches)

    def _cluster(self, cluster: GPUCluster) -> ClusterStatus:
        report = cluster.report
        if report is None:
            fact = Fact("Healthy", False, "NoHeartbeat", "Its agent has never reported")
            return ClusterStatus(phase="Pending", conditions=conditions_of(cluster, self.now, fact))
        problems = [*(f"{node.node_name} {node.problem}" for node in report.nodes if node.problem), *report.problems]
        phase: Literal["Lost", "Degraded", "Ready"]
        if cluster.name in self.ledger.lost:
            phase, fact = "Lost", Fact("Healthy", False, "AgentSilent", "Its agent has stopped reporting")
        elif problems:
            phase, fact = "Degraded", Fact("Healthy", False, "Degraded", "; ".join(problems[:_PROBLEMS_NAMED]))
        else:
            phase, fact = "Ready", Fact("Healthy", True, "Reporting")
        return ClusterStatus(
            phase=phase,
            total_gpus=report.count("total"),
            healthy_gpus=report.count("healthy"),
            allocated_gpus=report.count("allocated"),
            conditions=conditions_of(cluster, self.now, fact),
        )

    def _pool(self, pool: GPUPool) -> PoolStatus:
        clusters = []
        for cluster in self.snapshot.members[pool.name]:
            found = devices_in(pool, cluster)
            allocated = sum(each.allocated for _, each in found)
            promised = max(self._held[pool.name, cluster.name] + sum(each.foreign for _, each in found) - allocated, 0)
            free = sum(max(each.healthy - each.allocated, 0) for node, each in found if not node.problem) - promised
            clusters.append(
                PoolCluster(
                    name=cluster.name,
                    total_gpus=sum(each.total for _, each in found),
                    allocated_gpus=allocated,
                    available_gpus=0 if cluster.name in self.ledger.lost else max(free, 0),
                )
            )
        total = sum(each.total_gpus for each in clusters)
        none = f"{counted(len(clusters), 'cluster')} match, with no GPU of the model {pool.spec.hardware.gpu_model}"
        fact = Fact("Ready", True, "HasGPUs") if total else Fact("Ready", False, "NoGPUs", none)
        return PoolStatus(
            total_gpus=total,
            allocated_gpus=sum(each.allocated_gpus for each in clusters),
            available_gpus=sum(each.available_gpus for each in clusters),
            clusters=clusters,
            conditions=conditions_of(pool, self.now, fact, *self._deletion(pool)),
        )

    def _quota(self, quota: GPUTenantQuota) -> QuotaStatus:
        tenant, budget = quota.spec.tenant, quota.spec.budget
        if (counted_one := self.snapshot.quota[tenant]) is not quota:
            conflict = Fact(
                "Accepted", False, "Conflict", f"The older quota {counted_one.name} has the tenant {tenant}"
            )
            return QuotaStatus(conditions=conditions_of(quota, self.now, conflict))
        accepted = Fact("Accepted", True, "Accepted")
        if taken := [name for name in quota.spec.namespaces if self.snapshot.owner[name].tenant != tenant]:
            accepted = Fact(
                "Accepted", False, "NamespaceTaken", f"All holds but for {', '.join(taken)}, which another tenant has"
            )
        usage = {}
        for pool in quota.spec.pools:
            reserved, on_demand, spot = (self.used[Account(tenant, pool.pool_ref, tier)] for tier in TIERS)
            usage[pool.pool_ref] = PoolUsage(reserved_gpus=reserved, on_demand_gpus=on_demand, spot_gpus=spot)
        fact = Fact("WithinBudget", True, "WithinBudget")
        if passed := budget and budget.passed_at(self.spend[tenant]):
            blocks = any(each.action == "block" for each in passed)
            message = f"{max(each.percent for each in passed)}% of this month's budget is spent"
            message += ". New endpoints are refused." if blocks else ""
            fact = Fact("WithinBudget", False, "BudgetExceeded" if blocks else "BudgetAlert", message)
        return QuotaStatus(
            current_usage=usage,
            current_month_spend=f"{self.spend[tenant]:.2f}",
            projected_month_spend=f"{self.projected[tenant]:.2f}",
            conditions=conditions_of(quota, self.now, accepted, fact, *self._deletion(quota)),
        )

    def _deletion(self, subject: GPUPool | GPUTenantQuota) -> Iterator[Fact]:
        if subject.metadata.deletion_timestamp and (users := users_of(subject, self.snapshot, self.ledger)):
            message = f"Its deletion waits for {counted(len(users), 'endpoint')}"
            yield Fact("DeletionHeld", True, "InUse", f"{message}: {', '.join(users[:_PROBLEMS_NAMED])}")

    def _cache(self, cache: ModelCache) -> CacheStatus:
        copies = [
            CacheCopy(cluster=cluster.name, namespace=each.namespace, model=each.name, state=each.state)
            for cluster in self.snapshot.clusters
            for each in (cluster.report.cached_models if cluster.report else ())
            if each.cache == cache.name
        ]
        states = Counter(copy.state for copy in copies)
        worst_first: tuple[CacheState, ...] = ("Failed", "Downloading", "Pending", "Ready")
        phase: CacheState = next((state for state in worst_first if states[state]), "Pending")
        fact = Fact("Ready", phase == "Ready", phase, f"{states['Ready']} of {len(copies)} ready")
        return CacheStatus(phase=phase, copies=copies, conditions=conditions_of(cache, self.now, fact))
