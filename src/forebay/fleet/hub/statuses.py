"""What each resource's status says after a pass."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from statistics import fmean
from typing import Literal, NamedTuple

from forebay.fleet.hub.deciding import Decision
from forebay.fleet.hub.ledger import Account, Entry
from forebay.fleet.hub.metering import projected_by_tenant, spend_by_tenant
from forebay.fleet.hub.world import World, devices_in
from forebay.fleet.resources.base import TIERS, Condition
from forebay.fleet.resources.cache import CacheCopy, CacheStatus, ModelCache
from forebay.fleet.resources.cluster import ClusterStatus, GPUCluster
from forebay.fleet.resources.endpoint import EndpointSpec, EndpointStatus, InferenceEndpoint, Phase, PlacedOn
from forebay.fleet.resources.pool import GPUPool, PoolCluster, PoolStatus
from forebay.fleet.resources.quota import GPUTenantQuota, PoolUsage, QuotaStatus
from forebay.fleet.resources.report import CacheState, Traffic
from forebay.wording import counted

Subject = GPUCluster | GPUPool | InferenceEndpoint | ModelCache | GPUTenantQuota
Status = ClusterStatus | PoolStatus | EndpointStatus | CacheStatus | QuotaStatus
_CLUSTERS_NAMED = 10


class _Fact(NamedTuple):
    type: str
    holds: bool
    reason: str
    message: str = ""


class Statuses:
    def __init__(self, world: World, decision: Decision, now: datetime, logs: set[str]) -> None:
        self.world = world
        self.ledger = decision.ledger
        self.now = now
        self.spend = spend_by_tenant(self.ledger, now)
        self.projected = projected_by_tenant(world, self.ledger, now)
        self.used: Counter[Account] = Counter()
        self._held: Counter[tuple[str, str]] = Counter()
        self._decision = decision
        self._logs = logs
        for key, entry in self.ledger.entries.items():
            placed, gpus = self._placed_on(key, entry), entry.spec.resources.gpu_count
            self.used[entry.account] += max(sum(each.replicas for each in placed) * gpus, entry.spec.needed_gpus)
            for each in placed:
                self._held[entry.account.pool, each.cluster] += each.replicas * gpus
        self.endpoints = {endpoint.key: self._endpoint(endpoint) for endpoint in world.endpoints}

    def all(self) -> Iterator[tuple[Subject, Status]]:
        yield from ((each, self.endpoints[each.key]) for each in self.world.endpoints)
        yield from ((each, self._cluster(each)) for each in self.world.clusters)
        yield from ((each, self._pool(each)) for each in self.world.pools)
        yield from ((each, self._quota(each)) for each in self.world.quotas)
        yield from ((each, self._cache(each)) for each in self.world.caches)

    def _conditions(self, subject: Subject, *facts: _Fact) -> list[Condition]:
        before = {each.type: each for each in (subject.status and subject.status.conditions) or ()}
        conditions = []
        for kind, holds, reason, message in facts:
            status: Literal["True", "False"] = "True" if holds else "False"
            since = before[kind].last_transition_time if kind in before and before[kind].status == status else self.now
            conditions.append(
                Condition(
                    type=kind,
                    status=status,
                    reason=reason,
                    message=message,
                    last_transition_time=since.replace(microsecond=0),
                    observed_generation=subject.metadata.generation,
                )
            )
        return conditions

    def _cluster(self, cluster: GPUCluster) -> ClusterStatus:
        report = cluster.report
        if report is None:
            fact = _Fact("Healthy", False, "NoHeartbeat", "Its agent has never reported")
            return ClusterStatus(phase="Pending", conditions=self._conditions(cluster, fact))
        problems = [*(f"{node.node_name} {node.problem}" for node in report.nodes if node.problem), *report.problems]
        phase: Literal["Lost", "Degraded", "Ready"]
        if cluster.name in self.ledger.lost:
            phase, fact = "Lost", _Fact("Healthy", False, "AgentSilent", "Its agent has stopped reporting")
        elif problems:
            phase, fact = "Degraded", _Fact("Healthy", False, "Degraded", "; ".join(problems[:_CLUSTERS_NAMED]))
        else:
            phase, fact = "Ready", _Fact("Healthy", True, "Reporting")
        return ClusterStatus(
            phase=phase,
            total_gpus=report.count("total"),
            healthy_gpus=report.count("healthy"),
            allocated_gpus=report.count("allocated"),
            conditions=self._conditions(cluster, fact),
        )

    def _pool(self, pool: GPUPool) -> PoolStatus:
        clusters = []
        for cluster in self.world.members[pool.name]:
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
        fact = _Fact("Ready", True, "HasGPUs") if total else _Fact("Ready", False, "NoGPUs", none)
        return PoolStatus(
            total_gpus=total,
            allocated_gpus=sum(each.allocated_gpus for each in clusters),
            available_gpus=sum(each.available_gpus for each in clusters),
            clusters=clusters,
            conditions=self._conditions(pool, fact),
        )

    def _quota(self, quota: GPUTenantQuota) -> QuotaStatus:
        if conflict := self.world.conflicts.get(quota.name):
            return QuotaStatus(conditions=self._conditions(quota, _Fact("Accepted", False, "Conflict", conflict)))
        tenant, budget = quota.spec.tenant, quota.spec.budget
        usage = {}
        for pool in quota.spec.pools:
            reserved, on_demand, spot = (self.used[Account(tenant, pool.pool_ref, tier)] for tier in TIERS)
            usage[pool.pool_ref] = PoolUsage(reserved_gpus=reserved, on_demand_gpus=on_demand, spot_gpus=spot)
        fact = _Fact("WithinBudget", True, "WithinBudget")
        if passed := budget and budget.passed_at(self.spend[tenant]):
            blocks = any(each.action == "block" for each in passed)
            message = f"{max(each.percent for each in passed)}% of this month's budget is spent"
            message += ". New endpoints are refused." if blocks else ""
            fact = _Fact("WithinBudget", False, "BudgetExceeded" if blocks else "BudgetAlert", message)
        return QuotaStatus(
            current_usage=usage,
            current_month_spend=f"{self.spend[tenant]:.2f}",
            projected_month_spend=f"{self.projected[tenant]:.2f}",
            conditions=self._conditions(quota, _Fact("Accepted", True, "Accepted"), fact),
        )

    def _cache(self, cache: ModelCache) -> CacheStatus:
        copies = [
            CacheCopy(cluster=cluster.name, namespace=each.namespace, model=each.name, state=each.state)
            for cluster in self.world.clusters
            for each in (cluster.report.cached_models if cluster.report else ())
            if each.cache == cache.name
        ]
        states = Counter(copy.state for copy in copies)
        worst_first: tuple[CacheState, ...] = ("Failed", "Downloading", "Pending", "Ready")
        phase: CacheState = next((state for state in worst_first if states[state]), "Pending")
        fact = _Fact("Ready", phase == "Ready", phase, f"{states['Ready']} of {len(copies)} ready")
        return CacheStatus(phase=phase, copies=copies, conditions=self._conditions(cache, fact))

    def _placed_on(self, key: str, entry: Entry) -> list[PlacedOn]:
        placed = []
        for cluster, share in sorted(entry.shares.items()):
            seen = self.world.sighting(key, cluster)
            pods = [pod for pod in seen.pods if pod.name not in share.evict][: share.ceiling]
            placed.append(
                PlacedOn(
                    cluster=cluster,
                    replicas=max(len(pods), share.floor),
                    ready_replicas=0 if cluster in self.ledger.lost else sum(pod.ready for pod in pods),
                    max_replicas=share.ceiling,
                    gpu_utilization=seen.traffic.gpu_utilization,
                )
            )
        return placed

    def _endpoint(self, endpoint: InferenceEndpoint) -> EndpointStatus:
        key, entry = endpoint.key, self.ledger.entries.get(endpoint.key)
        admitted = _Fact("Admitted", True, "Admitted")
        if refusal := self._decision.refusals.get(key):
            admitted = _Fact(
                "Admitted", False, refusal.reason, f"{refusal}" + (". The earlier spec stays." * bool(entry))
            )
        if entry is None:
            conditions = self._conditions(endpoint, admitted, admitted._replace(type="EndpointReady"))
            owner = self.world.owner.get(endpoint.metadata.namespace)
            return EndpointStatus(phase="Failed", tenant=owner.tenant if owner else None, conditions=conditions)

        placed, seen = self._placed_on(key, entry), [self.world.sighting(key, cluster) for cluster in entry.shares]
        ready, total = sum(each.ready_replicas for each in placed), sum(each.replicas for each in placed)
        room = self._room(key, entry)
        phase, readiness = self._readiness(key, entry, ready, total, room)
        is_cached = bool(entry.shares) and all(share.cache for share in entry.shares.values())
        cached = _Fact("ModelCached", is_cached, "Cached" if is_cached else "NotCached")
        ingress = entry.spec.ingress
        return EndpointStatus(
            phase=phase,
            tenant=entry.tenant,
            ready_replicas=ready,
            total_replicas=total,
            placed_on=placed,
            endpoint=entry.spec.hostname and f"{'https' if ingress.tls else 'http'}://{entry.spec.hostname}",
            model_loaded=ready > 0,
            traffic=_together([each.traffic for each in seen]),
            moves=entry.moves,
            logs=[tail for each in seen for tail in each.logs or ()]
            if key in self._logs and any(each.logs is not None for each in seen)
            else None,
            conditions=self._conditions(endpoint, admitted, room, cached, readiness, _applied(entry.spec)),
        )

    def _room(self, key: str, entry: Entry) -> _Fact:
        live = sum(share.floor for cluster, share in entry.shares.items() if cluster not in self.ledger.lost)
        if (missing := entry.spec.scaling.needed - live) <= 0:
            return _Fact("Placed", True, "Placed")
        members = {cluster.name for cluster in self.world.members[entry.account.pool]}
        reasons = [
            f"{each.cluster}: {each.why_not}"
            for each in self._decision.outcomes[key].verdicts
            if each.cluster in members
        ]
        why = "; ".join(reasons[:_CLUSTERS_NAMED]) or "the pool has no cluster"
        return _Fact("Placed", False, "NoRoom", f"No place for {counted(missing, 'replica')} ({why})")

    def _readiness(self, key: str, entry: Entry, ready: int, total: int, room: _Fact) -> tuple[Phase, _Fact]:
        seen = {cluster: self.world.sighting(key, cluster) for cluster in entry.shares}
        problem = next((f"{cluster}: {each.problem}" for cluster, each in seen.items() if each.problem), "")
        has_pods = any(each.pods for each in seen.values())
        if ready:
            phase: Phase = "Running" if ready == total and room.holds else "Scaling"
            return phase, _Fact("EndpointReady", True, "Serving", problem)
        if not room.holds:
            return "Pending", room._replace(type="EndpointReady")
        if problem:
            return "Failed", _Fact("EndpointReady", False, "ClusterProblem", problem)
        if has_pods:
            return "Downloading", _Fact("EndpointReady", False, "Loading", "Its pods are loading the model")
        return "Pending", _Fact(
            "EndpointReady", False, "ScaledToZero" if entry.spec.scaling.scale_to_zero else "Starting"
        )


def _applied(spec: EndpointSpec) -> _Fact:
    ignored = ["ingress.rateLimit, which needs a policy of your Gateway's own"] * bool(spec.ingress.rate_limit)
    ignored += ["routing.strategy, which is the workers' setting"] * (spec.routing.strategy != "least-loaded")
    if ignored:
        return _Fact("FullyApplied", False, "FieldsIgnored", f"Not applied: {'; '.join(ignored)}")
    return _Fact("FullyApplied", True, "FullyApplied")


def _together(parts: list[Traffic]) -> Traffic:
    def combined(name: str) -> float | None:
        values = [value for part in parts if (value := getattr(part, name)) is not None]
        if name in ("first_token_seconds", "gpu_utilization"):
            return round(fmean(values), 3) if values else None
        return round(float(sum(values)), 3)

    return Traffic.model_validate({name: combined(name) for name in Traffic.model_fields})
