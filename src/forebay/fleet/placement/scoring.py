"""Judging each cluster for one more replica."""

from collections import Counter
from typing import NamedTuple

from forebay.fleet.placement.room import Bench, Room, Seat
from forebay.fleet.placement.terms import Claim, Parts, Site, Verdict
from forebay.humanize import counted

LOST = "ClusterLost"
STUCK = "Unschedulable"


class Bar(NamedTuple):
    reason: str
    detail: str


def bar(site: Site | None, claim: Claim) -> Bar | None:
    """What keeps a claim from a cluster, however much room it has."""
    if site is None or claim.pool not in site.pools:
        return Bar("LeftPool", f"it is not in the pool {claim.pool}")
    if site.region not in claim.regions:
        return Bar("PolicyDenied", f"the policy does not allow its region {site.region!r}")
    if site.is_lost:
        return Bar(LOST, "its agent is silent")
    if site.name in claim.barred_at:
        return Bar(STUCK, "its scheduler lately found no node for this endpoint")
    return None


def judge(room: Room, claim: Claim) -> list[Verdict]:
    """The best first, and those that are ruled out last."""
    ruled_out, fitting = [], []
    for site in room.sites.values():
        if barred := bar(site, claim):
            ruled_out.append(Verdict(site.name, why_not=barred.detail))
        elif why := room.why_shut(site.name, claim):
            ruled_out.append(Verdict(site.name, why_not=why))
        elif bench := room.tightest(site.name, claim):
            fitting.append((site, bench, sum(each.free for each in room.open_benches(site.name, claim.pool))))
        else:
            ruled_out.append(Verdict(site.name, why_not=f"no node has {counted(claim.gpus, 'free GPU')}"))

    most_free = max((free for *_, free in fitting), default=0)
    cheapest = min((site.cost for site, *_ in fitting), default=0)
    replicas = Counter(seat.cluster for seat in room.seats[claim.key])
    scored = []
    for site, bench, free in fitting:
        parts = Parts(
            headroom=free / most_free,
            cache_hit=float(site.name in claim.cached_at),
            locality=float(site.region in claim.preferred_regions),
            fragmentation=claim.gpus / bench.free,
            cost=cheapest / site.cost,
            spread=1 / (1 + replicas[site.name]),
        )
        score = sum(part * weight for part, weight in zip(parts, claim.weights, strict=True))
        scored.append(Verdict(site.name, score, parts))
    return sorted(scored, key=lambda verdict: -(verdict.score or 0)) + ruled_out


def least_harm(room: Room, claim: Claim) -> tuple[Bench, list[Seat]] | None:
    """The node to preempt on, and whom: the lowest rank, then the fewest needed replicas, then the fewest GPUs."""
    best: tuple[Bench, list[Seat]] | None = None
    least = (claim.rank, 0, 0)
    for site in room.sites.values() if claim.may_preempt else ():
        if site.name in claim.failed_at or bar(site, claim) or room.why_shut(site.name, claim):
            continue
        for bench in room.open_benches(site.name, claim.pool):
            # Nothing that ranks above the best choice's victims can be part of a better one.
            lower = [seat for seat in bench.seats if seat.claim.rank <= least[0] and _gives_way(seat.claim, claim)]
            if lower and (victims := _victims(bench, lower, claim)) and (harm := _harm(victims)) < least:
                best, least = (bench, victims), harm
    return best


def _gives_way(holder: Claim, claim: Claim) -> bool:
    return holder.is_preemptible and holder.rank < claim.rank and holder.pool == claim.pool


def _victims(bench: Bench, lower: list[Seat], claim: Claim) -> list[Seat]:
    surplus = bench.free + sum(seat.claim.gpus for seat in lower) - claim.gpus
    if surplus < 0:
        return []
    # Start from all of them, and spare each that can be spared, the most important first.
    victims = []
    for seat in sorted(lower, key=lambda seat: (seat.claim.rank, seat.is_needed), reverse=True):
        if seat.claim.gpus <= surplus:
            surplus -= seat.claim.gpus
        else:
            victims.append(seat)
    return victims


def _harm(victims: list[Seat]) -> tuple[tuple[int, int], int, int]:
    needed = sum(seat.is_needed for seat in victims)
    return max(seat.claim.rank for seat in victims), needed, sum(seat.claim.gpus for seat in victims)
