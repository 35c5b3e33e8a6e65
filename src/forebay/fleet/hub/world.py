"""All the resources on the hub, at one pass."""

import asyncio
from dataclasses import dataclass, field
from functools import cached_property

from forebay.fleet.kube import CONFIG_MAP, NAMESPACE, Kube, read_all
from forebay.fleet.resources.cache import ModelCache
from forebay.fleet.resources.cluster import GPUCluster
from forebay.fleet.resources.endpoint import InferenceEndpoint, ModelSource
from forebay.fleet.resources.pool import GPUPool
from forebay.fleet.resources.quota import GPUTenantQuota, QuotaSpec
from forebay.fleet.resources.report import Devices, EndpointReport, NodeReport

POLICIES = "policies"


@dataclass(frozen=True)
class World:
    """Each list has the oldest first."""

    clusters: list[GPUCluster] = field(default_factory=list)
    pools: list[GPUPool] = field(default_factory=list)
    quotas: list[GPUTenantQuota] = field(default_factory=list)
    endpoints: list[InferenceEndpoint] = field(default_factory=list)
    caches: list[ModelCache] = field(default_factory=list)
    policies: dict[str, str] = field(default_factory=dict)
    """By file name."""

    @cached_property
    def cluster(self) -> dict[str, GPUCluster]:
        return {cluster.name: cluster for cluster in self.clusters}

    @cached_property
    def pool(self) -> dict[str, GPUPool]:
        return {pool.name: pool for pool in self.pools}

    @cached_property
    def members(self) -> dict[str, list[GPUCluster]]:
        """By pool."""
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
    def conflicts(self) -> dict[str, str]:
        """Why a quota does not count: an older one has its tenant or one of its namespaces."""
        owners: dict[str, str] = {}
        found = {}
        for quota in self.quotas:
            wanted = [f"tenant {quota.spec.tenant}", *(f"namespace {name}" for name in quota.spec.namespaces)]
            if taken := next((each for each in wanted if each in owners), None):
                found[quota.name] = f"The older quota {owners[taken]} has the {taken}"
            else:
                owners |= dict.fromkeys(wanted, quota.name)
        return found

    @cached_property
    def tenant(self) -> dict[str, QuotaSpec]:
        return {quota.spec.tenant: quota.spec for quota in self.quotas if quota.name not in self.conflicts}

    @cached_property
    def owner(self) -> dict[str, QuotaSpec]:
        """By namespace."""
        return {namespace: quota for quota in self.tenant.values() for namespace in quota.namespaces}

    @cached_property
    def sightings(self) -> dict[str, dict[str, EndpointReport]]:
        """By endpoint and then by cluster."""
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
        """By cluster, a cache that has the model."""
        return (
            self._ready_copies.get((namespace, model.name, model.revision), {}) if model.source == "huggingface" else {}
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


async def read_world(kube: Kube) -> World:
    clusters, pools, quotas, endpoints, caches, policies = await asyncio.gather(
        read_all(kube, GPUCluster),
        read_all(kube, GPUPool),
        read_all(kube, GPUTenantQuota),
        read_all(kube, InferenceEndpoint),
        read_all(kube, ModelCache),
        kube.get(CONFIG_MAP, POLICIES, NAMESPACE),
    )
    return World(clusters, pools, quotas, endpoints, caches, (policies or {}).get("data", {}))
