"""A snapshot of all the resources on the hub for one pass, and which clusters have fallen silent."""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

from forebay.fleet.hub.ledger import Ledger
from forebay.fleet.kube import CONFIG_MAP, NAMESPACE, Kube, read_all
from forebay.fleet.resources.cache import ModelCache
from forebay.fleet.resources.cluster import Devices, EndpointReport, GPUCluster, NodeReport
from forebay.fleet.resources.endpoint import InferenceEndpoint, ModelSource
from forebay.fleet.resources.pool import GPUPool
from forebay.fleet.resources.quota import GPUTenantQuota, QuotaSpec

POLICIES = "policies"


@dataclass(frozen=True)
class Snapshot:
    """The hub's resources at one moment. Each list has the oldest first."""

    clusters: list[GPUCluster] = field(default_factory=list)
    pools: list[GPUPool] = field(default_factory=list)
    quotas: list[GPUTenantQuota] = field(default_factory=list)
    endpoints: list[InferenceEndpoint] = field(default_factory=list)
    caches: list[ModelCache] = field(default_factory=list)
    policies: dict[str, str] = field(default_factory=dict)
    """The Cedar policies by file name."""
    holders: dict[str, str] = field(default_factory=dict)
    """For each namespace, the tenant whose endpoints run there."""

    @cached_property
    def cluster(self) -> dict[str, GPUCluster]:
        return {cluster.name: cluster for cluster in self.clusters}

    @cached_property
    def pool(self) -> dict[str, GPUPool]:
        return {pool.name: pool for pool in self.pools}

    @cached_property
    def members(self) -> dict[str, list[GPUCluster]]:
        """The clusters of each pool."""
        return {
            pool.name: [each for each in self.clusters if pool.spec.cluster_selector.matches(each.metadata.labels)]
            for pool in self.pools
        }

    @cached_property
    def pools_at(self) -> dict[str, list[GPUPool]]:
        found: dict[str, list[GPUPool]] = {name: [] for name in self.cluster}
        for pool in self.pools:
            for cluster in self.members[pool.name]:
                found[cluster.name].append(pool)
        return found

    @cached_property
    def quota(self) -> dict[str, GPUTenantQuota]:
        """Each tenant's quota. If it has two, the older counts."""
        return {quota.spec.tenant: quota for quota in reversed(self.quotas)}

    @cached_property
    def tenant(self) -> dict[str, QuotaSpec]:
        """A namespace's tenant. Of two that claim it, this is the one with endpoints there, or else the older."""
        specs = [quota.spec for quota in self.quotas if self.quota[quota.spec.tenant] is quota]
        owners: dict[str, str] = {}
        for spec in specs:
            for name in spec.namespaces:
                if name not in owners or self.holders.get(name) == spec.tenant:
                    owners[name] = spec.tenant
        kept = ([name for name in dict.fromkeys(spec.namespaces) if owners[name] == spec.tenant] for spec in specs)
        return {
            spec.tenant: spec.model_copy(update={"namespaces": names}) for spec, names in zip(specs, kept, strict=True)
        }

    @cached_property
    def owner(self) -> dict[str, QuotaSpec]:
        """The tenant that owns each namespace."""
        return {namespace: quota for quota in self.tenant.values() for namespace in quota.namespaces}

    @cached_property
    def sightings(self) -> dict[str, dict[str, EndpointReport]]:
        """The agents' reports, by endpoint and then by cluster."""
        found: dict[str, dict[str, EndpointReport]] = {}
        for cluster in self.clusters:
            for each in cluster.report.endpoints if cluster.report else ():
                found.setdefault(each.key, {})[cluster.name] = each
        return found

    @cached_property
    def _ready_copies(self) -> dict[tuple[str, str, str], dict[str, str]]:
        wanted = {(cache.name, each.name, each.revision) for cache in self.caches for each in cache.spec.models}
        found: dict[tuple[str, str, str], dict[str, str]] = {}
        for cluster in self.clusters:
            for copy in cluster.report.cached_models if cluster.report else ():
                if copy.state == "Ready" and (copy.cache, copy.name, copy.revision) in wanted:
                    found.setdefault((copy.namespace, copy.name, copy.revision), {})[cluster.name] = copy.cache
        return found

    def caches_of(self, namespace: str, model: ModelSource) -> dict[str, str]:
        """Return, for each cluster, a cache that has the model."""
        return (
            self._ready_copies.get((namespace, model.name, model.revision), {}) if model.source == "huggingface" else {}
        )

    def promises(self, cache: str, cluster: str, namespace: str, model: ModelSource) -> bool:
        return model.source == "huggingface" and any(
            (each.name, each.revision) == (model.name, model.revision)
            for found in self.caches
            if found.name == cache and found.is_for(self.cluster[cluster], namespace)
            for each in found.spec.models
        )

    def sighting(self, key: str, cluster: str) -> EndpointReport:
        return self.sightings.get(key, {}).get(cluster) or EndpointReport(key=key)


def devices_in(pool: GPUPool, cluster: GPUCluster) -> list[tuple[NodeReport, Devices]]:
    hardware = pool.spec.hardware
    return [
        (node, devices)
        for node in (cluster.report.nodes if cluster.report else ())
        for devices in node.devices
        if devices.resource == hardware.resource and hardware.matches(node.gpu_model)
    ]


async def read_snapshot(kube: Kube, ledger: Ledger) -> Snapshot:
    clusters, pools, quotas, endpoints, caches, policies = await asyncio.gather(
        read_all(kube, GPUCluster),
        read_all(kube, GPUPool),
        read_all(kube, GPUTenantQuota),
        read_all(kube, InferenceEndpoint),
        read_all(kube, ModelCache),
        kube.get(CONFIG_MAP, POLICIES, NAMESPACE),
    )
    holders = {key.partition("/")[0]: entry.tenant for key, entry in ledger.entries.items()}
    return Snapshot(clusters, pools, quotas, endpoints, caches, (policies or {}).get("data", {}), holders)


class Liveness:
    def __init__(self, patience_seconds: float) -> None:
        self._patience_seconds = patience_seconds
        self._changes: dict[str, tuple[datetime, float]] = {}
        self._lost_at: dict[str, float] = {}
        self.doubtful: set[str] = set()
        """The clusters that are late or only just back. When all agents lose the hub they go and return one by one."""

    def start_again(self) -> None:
        """Start the clocks again. While the operator could not reach the hub, the agents probably could not either."""
        self._changes = {}

    def lost(self, clusters: Iterable[GPUCluster], before: Mapping[str, datetime], now: float) -> dict[str, datetime]:
        """Return each lost cluster's last heartbeat. One that was lost `before` stays so until it sends another."""
        changes = {}
        for cluster in clusters:
            if cluster.report:
                last = self._changes.get(cluster.name)
                changes[cluster.name] = last if last and last[0] == cluster.report.time else (cluster.report.time, now)
        self._changes = changes
        lost = {
            name: beat
            for name, (beat, seen_at) in changes.items()
            if before.get(name) == beat or now - seen_at > self._patience_seconds
        }
        margin = self._patience_seconds / 3
        self._lost_at = {name: at for name, at in self._lost_at.items() if now - at < margin} | dict.fromkeys(lost, now)
        self.doubtful = {
            name for name, (_, seen_at) in changes.items() if now - seen_at > margin
        } | self._lost_at.keys()
        return lost
