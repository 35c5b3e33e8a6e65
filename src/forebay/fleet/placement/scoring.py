"""Judging each cluster for one more replica."""

from collections import Counter
from typing import NamedTuple

from forebay.fleet.placement.capacity import FleetCapacity, NodeCapacity, Replica
from forebay.fleet.placement.models import Cluster, ClusterScore, GpuRequest, ScoreParts
from forebay.humanize import counted

LOST = "ClusterLost"
STUCK = "Unschedulable"


class Exclusion(NamedTuple):
    reason: str
    detail: str


def exclusion_of(site: Cluster | None, claim: GpuRequest) -> Exclusion | None:
    """Return what keeps a request from a cluster however much room that has, or None."""
    if site is None or claim.pool not in site.pools:
        return Exclusion("LeftPool", f"it is not in the pool {claim.pool}")
    if site.region not in claim.regions:
        return Exclusion("PolicyDenied", f"the policy does not allow its region {site.region!r}")
    if site.is_lost:
        return Exclusion(LOST, "its agent is silent")
    if site.name in claim.barred_at:
        return Exclusion(STUCK, "its scheduler lately found no node for this endpoint")
    return None


def score_clusters(capacity: FleetCapacity, claim: GpuRequest) -> list[ClusterScore]:
    """Return each cluster's score, with the best first and those that are ruled out last."""
    ruled_out, fitting = [], []
    for site in capacity.sites.values():
        if excluded := exclusion_of(site, claim):
            ruled_out.append(ClusterScore(site.name, why_not=excluded.detail))
        elif why := capacity.why_closed(site.name, claim):
            ruled_out.append(ClusterScore(site.name, why_not=why))
        elif host := capacity.tightest(site.name, claim):
            fitting.append((site, host, sum(each.free for each in capacity.open_hosts(site.name, claim.pool))))
        else:
            ruled_out.append(ClusterScore(site.name, why_not=f"no node has {counted(claim.gpus, 'free GPU')}"))

    most_free = max((free for *_, free in fitting), default=0)
    cheapest = min((site.cost for site, *_ in fitting), default=0)
    counts = Counter(replica.cluster for replica in capacity.replicas[claim.key])
    scored = []
    for site, host, free in fitting:
        parts = ScoreParts(
            headroom=free / most_free,
            cache_hit=float(site.name in claim.cached_at),
            locality=float(site.region in claim.preferred_regions),
            fragmentation=claim.gpus / host.free,
            cost=cheapest / site.cost,
            spread=1 / (1 + counts[site.name]),
        )
        score = sum(part * weight for part, weight in zip(parts, claim.weights, strict=True))
        scored.append(ClusterScore(site.name, score, parts))
    return sorted(scored, key=lambda verdict: -(verdict.score or 0)) + ruled_out


def choose_victims(capacity: FleetCapacity, claim: GpuRequest) -> tuple[NodeCapacity, list[Replica]] | None:
    """Return the node and the replicas to preempt: the lowest rank, then the fewest needed, then the fewest GPUs."""
    best: tuple[NodeCapacity, list[Replica]] | None = None
    least = (claim.rank, 0, 0)
    for site in capacity.sites.values() if claim.may_preempt else ():
        if site.name in claim.failed_at or exclusion_of(site, claim) or capacity.why_closed(site.name, claim):
            continue
        for host in capacity.open_hosts(site.name, claim.pool):
            # Nothing that ranks above the best choice's victims can be part of a better one.
            lower = [
                replica
                for replica in host.replicas
                if replica.claim.rank <= least[0] and _gives_way(replica.claim, claim)
            ]
            if lower and (victims := _victims(host, lower, claim)) and (harm := _harm(victims)) < least:
                best, least = (host, victims), harm
    return best


def _gives_way(holder: GpuRequest, claim: GpuRequest) -> bool:
    return holder.is_preemptible and holder.rank < claim.rank and holder.pool == claim.pool


def _victims(host: NodeCapacity, lower: list[Replica], claim: GpuRequest) -> list[Replica]:
    surplus = host.free + sum(replica.claim.gpus for replica in lower) - claim.gpus
    if surplus < 0:
        return []
    # Start from all of them, and spare each that can be spared, the most important first.
    victims = []
    for replica in sorted(lower, key=lambda replica: (replica.claim.rank, replica.is_needed), reverse=True):
        if replica.claim.gpus <= surplus:
            surplus -= replica.claim.gpus
        else:
            victims.append(replica)
    return victims


def _harm(victims: list[Replica]) -> tuple[tuple[int, int], int, int]:
    needed = sum(replica.is_needed for replica in victims)
    return max(replica.claim.rank for replica in victims), needed, sum(replica.claim.gpus for replica in victims)
