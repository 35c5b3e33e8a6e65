"""The time to plan a fleet of 100 clusters and 10,000 GPUs. Exits 1 if a pass that places an endpoint takes 100 ms."""

import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

from forebay.fleet.placement.models import Allocation, Cluster, GpuRequest, Node, Pod, ScoreParts
from forebay.fleet.placement.planner import plan
from forebay.fleet.resources.pool import Weights

TARGET_MS = 100
ROUNDS = 15
QUOTAS = {"all": 10**6}


def claim(key: str, gpus: int, replicas: int, rank: int, held: dict[str, Allocation]) -> GpuRequest:
    weights = ScoreParts(**dict(Weights()))
    return GpuRequest(
        key, "pool", "all", gpus, replicas, replicas, weights, held, [""], (rank, 0), is_preemptible=rank < 1000
    )


def fleet(share_used: float) -> tuple[list[Cluster], list[GpuRequest]]:
    """Each cluster has twelve nodes of 8 GPUs and one of 4. Each endpoint has the replicas that fill one node."""
    chance, sites = random.Random(1), []
    claims: list[GpuRequest] = []
    for number in range(100):
        nodes = [Node(f"node-{at}", "gpu", gpus, ["pool"]) for at, gpus in enumerate([8] * 12 + [4])]
        sites.append(Cluster(f"cluster-{number}", nodes, ["pool"], cost=chance.uniform(0.5, 2)))
        for node in nodes:
            if chance.random() < share_used:
                gpus = chance.choice([size for size in (1, 2, 4, 8) if size <= node.gpus])
                pods = [Pod(f"pod-{at}", node.name) for at in range(node.gpus // gpus)]
                held = {sites[-1].name: Allocation(len(pods), len(pods), pods)}
                claims.append(claim(f"endpoint-{len(claims)}", gpus, len(pods), chance.choice([10, 100, 1000]), held))
    return sites, claims


def milliseconds(*works: Callable[[], object]) -> list[list[float]]:
    times: list[list[float]] = [[] for _ in works]
    for _ in range(ROUNDS):
        for work, taken in zip(works, times, strict=True):
            start = time.perf_counter()
            work()
            taken.append(1000 * (time.perf_counter() - start))
    return times


def main() -> None:
    print("| The fleet | Replicas that run | Plan, ms: median (range) | Times that of parsing its input as JSON |")
    print("|---|---|---|---|")
    slowest = 0.0
    for title, share_used in (("Empty", 0), ("80% used", 0.8), ("Full, so that it preempts", 1)):
        sites, claims = fleet(share_used)
        running = sum(each.needed for each in claims)
        claims.append(claim("new", 4, 4, 1000, {}))
        outcomes = plan(sites, claims, QUOTAS)
        assert len(outcomes["new"].gains) == 4
        assert any(each.losses for each in outcomes.values()) == (share_used == 1)
        ours, peer = milliseconds(
            partial(plan, sites, claims, QUOTAS), partial(json.loads, json.dumps([sites, claims]))
        )
        median = statistics.median(ours)
        times = f"{median:.0f} ({min(ours):.0f} to {max(ours):.0f})"
        print(f"| {title} | {running:,} | {times} | {median / statistics.median(peer):.1f} |")
        slowest = max(slowest, median)
    sys.exit(f"Missed the target of {TARGET_MS} ms" if slowest >= TARGET_MS else 0)


if __name__ == "__main__":
    main()
