"""The GPUs of each node, and the replicas that are assigned to them while a plan is made."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from forebay.fleet.placement.models import Cluster, GpuRequest, Node


@dataclass(slots=True, eq=False)
class Replica:
    """One replica. Until it has a pod, its node only proves that it fits, since the cluster's scheduler chooses."""

    claim: GpuRequest
    cluster: str
    host: "NodeCapacity"
    pod: str | None
    is_needed: bool


@dataclass(slots=True, eq=False)
class NodeCapacity:
    node: Node
    free: int
    replicas: list[Replica] = field(default_factory=list)


class FleetCapacity:
    def __init__(self, sites: Iterable[Cluster]) -> None:
        self.sites = {site.name: site for site in sorted(sites, key=lambda site: site.name)}
        self.hosts: defaultdict[tuple[str, str], dict[str, NodeCapacity]] = defaultdict(dict)
        """The nodes, by cluster and pool and then by name. Pools that overlap share the same objects."""
        self.replicas: defaultdict[str, list[Replica]] = defaultdict(list)
        """The replicas of each request."""
        self.cleared_for: dict[str, tuple[int, int]] = {}
        """By cluster, the highest rank that has preempted there and has no pod yet."""
        for site in self.sites.values():
            for node in site.nodes:
                host = NodeCapacity(node, node.gpus)
                for pool in node.pools:
                    self.hosts[site.name, pool][node.name] = host

    def open_hosts(self, cluster: str, pool: str) -> list[NodeCapacity]:
        return [host for host in self.hosts[cluster, pool].values() if host.node.is_open]

    def clear(self, cluster: str, claim: GpuRequest) -> None:
        self.cleared_for[cluster] = max(self.cleared_for.get(cluster, claim.rank), claim.rank)

    def why_closed(self, cluster: str, claim: GpuRequest) -> str | None:
        """Return why the cluster takes no new replica of this request for now, or None."""
        if self.sites[cluster].is_doubtful:
            return "its agent's heartbeat is not steady"
        # The scheduler might put a lower replica on the very GPUs that were freed.
        if claim.rank < self.cleared_for.get(cluster, claim.rank):
            return "it is being cleared for work of a higher priority"
        return None

    def tightest(self, cluster: str, claim: GpuRequest) -> NodeCapacity | None:
        fitting = [host for host in self.open_hosts(cluster, claim.pool) if host.free >= claim.gpus]
        return min(fitting, key=lambda host: host.free, default=None)

    def assign(
        self, claim: GpuRequest, cluster: str, host: NodeCapacity, pod: str | None = None, *, is_needed: bool
    ) -> None:
        replica = Replica(claim, cluster, host, pod, is_needed)
        host.free -= claim.gpus
        host.replicas.append(replica)
        self.replicas[claim.key].append(replica)

    def unassign(self, replica: Replica) -> None:
        replica.host.free += replica.claim.gpus
        replica.host.replicas.remove(replica)
        self.replicas[replica.claim.key].remove(replica)
