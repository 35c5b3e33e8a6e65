"""Makes the next ledger from the last and a snapshot: admission, then placement. Nothing here calls a cluster."""

from collections import defaultdict
from collections.abc import Callable, Collection
from datetime import datetime, timedelta
from typing import NamedTuple

from forebay.fleet.hub.admission import Rejection, admit
from forebay.fleet.hub.ledger import Entry, Ledger, Requester, Share
from forebay.fleet.hub.metering import over_budget
from forebay.fleet.hub.policy import Policy
from forebay.fleet.hub.snapshot import Snapshot, devices_in
from forebay.fleet.placement.models import Allocation, Cluster, EndpointPlan, GpuRequest, Node, Pod, ScoreParts
from forebay.fleet.placement.planner import plan
from forebay.fleet.resources.cluster import GPUCluster
from forebay.fleet.resources.endpoint import InferenceEndpoint, Move
from forebay.humanize import counted

_MOVES_KEPT = 10
_BARRED_FOR = timedelta(minutes=10)


class Decision(NamedTuple):
    ledger: Ledger
    refusals: dict[str, Rejection]
    outcomes: dict[str, EndpointPlan]


def decide(
    snapshot: Snapshot,
    ledger: Ledger,
    policy: Policy,
    requester_of: Callable[[InferenceEndpoint], Requester | None],
    now: datetime,
    unscheduled_seconds: float,
    doubtful: Collection[str] = (),
) -> Decision:
    entries, refusals = admit(snapshot, ledger, policy, over_budget(snapshot, ledger, now), requester_of)
    entries = {key: _with_bars(snapshot, key, entry, now, unscheduled_seconds) for key, entry in entries.items()}
    quotas = {
        str(account): snapshot.tenant[account.tenant].limit(account.pool, account.tier)
        for account in {entry.account for entry in entries.values()}
    }
    sites = [
        _site(snapshot, cluster, ledger.lost)._replace(is_doubtful=cluster.name in doubtful)
        for cluster in snapshot.clusters
    ]
    outcomes = plan(sites, [_claim(snapshot, key, entry, now) for key, entry in entries.items()], quotas)
    entries = {key: _placed(snapshot, key, entry, outcomes[key], now) for key, entry in entries.items()}
    return Decision(ledger.model_copy(update={"entries": entries}), refusals, outcomes)


def _with_bars(snapshot: Snapshot, key: str, entry: Entry, now: datetime, patience: float) -> Entry:
    """Bar the clusters in which a pod found no node. The plan counts only GPUs, and a scheduler counts more."""
    barred = dict(entry.barred_until)
    for cluster, share in entry.shares.items():
        seen = snapshot.sighting(key, cluster)
        if barred.get(cluster, now) > now:
            continue
        if len(seen.pods) >= share.floor:
            barred.pop(cluster, None)
        elif seen.unscheduled_seconds > patience:
            barred[cluster] = now + _BARRED_FOR
    return entry if barred == entry.barred_until else entry.model_copy(update={"barred_until": barred})


def _site(snapshot: Snapshot, cluster: GPUCluster, lost: Collection[str]) -> Cluster:
    nodes: dict[tuple[str, str], Node] = {}
    pools_of: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for pool in snapshot.pools_at[cluster.name]:
        for node, devices in devices_in(pool, cluster):
            key = node.node_name, devices.resource
            pools_of[key].append(pool.name)
            # The agent says which pods a sick GPU takes with it, so the others keep their places.
            gpus = devices.total if node.problem else devices.healthy
            nodes[key] = Node(*key, max(gpus - devices.foreign, 0), pools_of[key], is_open=not node.problem)
    pools = [pool.name for pool in snapshot.pools_at[cluster.name]]
    is_lost = cluster.name in lost or cluster.report is None
    return Cluster(cluster.name, list(nodes.values()), pools, cluster.spec.region, cluster.spec.cost_factor, is_lost)


def _claim(snapshot: Snapshot, key: str, entry: Entry, now: datetime) -> GpuRequest:
    spec, pool = entry.spec, snapshot.pool[entry.account.pool].spec
    tier = pool.tier(entry.account.tier)
    assert tier is not None
    held = {}
    for cluster, share in entry.shares.items():
        # The agent is replacing pods of another size, all at once.
        pods = [
            Pod(pod.name, pod.node, pod.fault)
            for pod in snapshot.sighting(key, cluster).pods
            if pod.name not in share.evict and pod.gpus == spec.resources.gpu_count
        ]
        held[cluster] = Allocation(share.floor, share.ceiling, pods, share.has_preempted)
    # Pods that run with no share have the weights loaded, which is as good as a cache.
    strays = [cluster for cluster, seen in snapshot.sightings.get(key, {}).items() if seen.pods and cluster not in held]
    return GpuRequest(
        key=key,
        pool=entry.account.pool,
        account=str(entry.account),
        gpus=spec.resources.gpu_count,
        needed=spec.scaling.needed,
        most=spec.scaling.most,
        weights=ScoreParts(**dict(pool.placement.weights)),
        held=held,
        regions=entry.regions,
        rank=(tier.rank, snapshot.tenant[entry.tenant].priority),
        is_preemptible=tier.can_be_preempted,
        may_preempt=pool.scheduling.preemption.within_pool != "Never",
        preferred_regions=spec.placement.preferred_regions or pool.placement.preferred_regions,
        cached_at={*snapshot.caches_of(key.partition("/")[0], spec.model), *strays},
        barred_at=[cluster for cluster, until in entry.barred_until.items() if until > now],
        failed_at=entry.barred_until,
    )


def _placed(snapshot: Snapshot, key: str, entry: Entry, outcome: EndpointPlan, now: datetime) -> Entry:
    namespace = key.partition("/")[0]
    caches, shares = snapshot.caches_of(namespace, entry.spec.model), {}
    for cluster, grant in outcome.grants.items():
        old = entry.shares.get(cluster)
        still_there = {pod.name for pod in snapshot.sighting(key, cluster).pods}
        evict = [name for name in (old.evict if old else ()) if name in still_there]
        evict += [loss.pod for loss in outcome.losses if loss.pod and loss.cluster == cluster]
        # A change of cache restarts the pods, so it stays while its ModelCache does, whatever one heartbeat says.
        cache = caches.get(cluster)
        if old:
            cache = (
                old.cache if old.cache and snapshot.promises(old.cache, cluster, namespace, entry.spec.model) else None
            )
        shares[cluster] = Share(
            floor=grant.floor,
            ceiling=grant.ceiling,
            cache=cache,
            evict=evict,
            has_preempted=cluster in outcome.preempted_at,
        )
    moves = [*entry.moves, *_moves(outcome, now)][-_MOVES_KEPT:]
    return entry.model_copy(update={"shares": shares, "moves": moves})


def _moves(outcome: EndpointPlan, now: datetime) -> list[Move]:
    clusters = ", ".join(sorted(set(outcome.gains)))
    placed = f"Placed {counted(len(outcome.gains), 'replica')} on {clusters}." if outcome.gains else ""
    losses = dict.fromkeys(f"Gave up GPUs on {loss.cluster}: {loss.detail}." for loss in outcome.losses)
    reason = outcome.losses[0].reason if outcome.losses else "Placed"
    return [Move(time=now, reason=reason, message=" ".join([*losses, placed]).strip())] if losses or placed else []
