"""The GPUs of each node, and the replicas that sit on them while a plan is made."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from forebay.fleet.placement.terms import Claim, Node, Site


@dataclass(slots=True, eq=False)
class Seat:
    """One replica. With no pod, its node is only a proof that it fits: the cluster's scheduler chooses."""

    claim: Claim
    cluster: str
    bench: "Bench"
    pod: str | None
    is_needed: bool


@dataclass(slots=True, eq=False)
class Bench:
    node: Node
    free: int
    seats: list[Seat] = field(default_factory=list)


class Room:
    def __init__(self, sites: Iterable[Site]) -> None:
        self.sites = {site.name: site for site in sorted(sites, key=lambda site: site.name)}
        self.benches: defaultdict[tuple[str, str], dict[str, Bench]] = defaultdict(dict)
        """By cluster and pool, and then by node. Pools that overlap share their benches."""
        self.seats: defaultdict[str, list[Seat]] = defaultdict(list)
        """By claim."""
        self.cleared_for: dict[str, tuple[int, int]] = {}
        """By cluster, the highest rank that has preempted there and has no pod yet."""
        for site in self.sites.values():
            for node in site.nodes:
                bench = Bench(node, node.gpus)
                for pool in node.pools:
                    self.benches[site.name, pool][node.name] = bench

    def open_benches(self, cluster: str, pool: str) -> list[Bench]:
        return [bench for bench in self.benches[cluster, pool].values() if bench.node.is_open]

    def clear(self, cluster: str, claim: Claim) -> None:
        self.cleared_for[cluster] = max(self.cleared_for.get(cluster, claim.rank), claim.rank)

    def why_shut(self, cluster: str, claim: Claim) -> str | None:
        """Why it takes no new replica of the claim for now."""
        if self.sites[cluster].is_doubtful:
            return "its agent's heartbeat is not steady"
        # The scheduler might put a lower replica on the very GPUs that were freed.
        if claim.rank < self.cleared_for.get(cluster, claim.rank):
            return "it is being cleared for work of a higher priority"
        return None

    def tightest(self, cluster: str, claim: Claim) -> Bench | None:
        fitting = [bench for bench in self.open_benches(cluster, claim.pool) if bench.free >= claim.gpus]
        return min(fitting, key=lambda bench: bench.free, default=None)

    def sit(self, claim: Claim, cluster: str, bench: Bench, pod: str | None = None, *, is_needed: bool) -> None:
        seat = Seat(claim, cluster, bench, pod, is_needed)
        bench.free -= claim.gpus
        bench.seats.append(seat)
        self.seats[claim.key].append(seat)

    def unseat(self, seat: Seat) -> None:
        seat.bench.free += seat.claim.gpus
        seat.bench.seats.remove(seat)
        self.seats[seat.claim.key].remove(seat)
