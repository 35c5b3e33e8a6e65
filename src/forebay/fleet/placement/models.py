"""What goes into a plan, and what comes out."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple


class Node(NamedTuple):
    """One kind of device on one machine."""

    name: str
    resource: str
    gpus: int
    """The GPUs that the fleet may use."""
    pools: Collection[str]
    is_open: bool = True
    """A node that is not open keeps its replicas, and takes no more."""


class Cluster(NamedTuple):
    name: str
    nodes: Sequence[Node]
    pools: Collection[str]
    region: str = ""
    cost: float = 1
    is_lost: bool = False
    is_doubtful: bool = False
    """Whether it may be about to be lost, in which case it keeps its replicas and takes no more."""


class ScoreParts(NamedTuple):
    """The parts of a score, or their weights."""

    headroom: float
    cache_hit: float
    locality: float
    fragmentation: float
    cost: float
    spread: float


class Pod(NamedTuple):
    name: str
    node: str
    fault: str | None = None


class Allocation(NamedTuple):
    """What the last plan gave an endpoint in one cluster, and what runs there."""

    floor: int
    ceiling: int
    pods: Sequence[Pod] = ()
    has_preempted: bool = False
    """Whether it has preempted others there, and still waits for their GPUs."""


class GpuRequest(NamedTuple):
    """An endpoint whose needed replicas are within its quota."""

    key: str
    pool: str
    account: str
    """Requests with the same account share a quota."""
    gpus: int
    needed: int
    most: int
    weights: ScoreParts
    held: Mapping[str, Allocation]
    regions: Collection[str]
    """The regions that the policy allows."""
    rank: tuple[int, int] = (0, 0)
    is_preemptible: bool = False
    may_preempt: bool = True
    preferred_regions: Collection[str] = ()
    cached_at: Collection[str] = ()
    barred_at: Collection[str] = ()
    failed_at: Collection[str] = ()
    """The clusters where its pod once found no node. It preempts nobody there, or it could do so for ever."""


class ClusterScore(NamedTuple):
    cluster: str
    score: float | None = None
    parts: ScoreParts | None = None
    why_not: str = ""


class Loss(NamedTuple):
    cluster: str
    reason: str
    detail: str
    pod: str | None = None


class ReplicaRange(NamedTuple):
    floor: int
    """Replicas that the endpoint needs, and has room for here."""
    ceiling: int
    """The floor, plus those that KEDA has added and spare room for more. All ceilings together fit nodes and quotas."""


class EndpointPlan(NamedTuple):
    grants: dict[str, ReplicaRange]
    losses: list[Loss]
    gains: list[str]
    """A cluster for each replica that is newly placed."""
    verdicts: list[ClusterScore]
    """The clusters' scores for the first of those, or for the replica that found no room."""
    preempted_at: set[str]
