"""Pools and quotas as Kueue's objects, so that a cluster holds to them while the hub is away.

A pool's cohort has its GPUs. Each tenant's queue for a tier has none of its own, and may borrow up to its limit.
"""

from collections.abc import Iterator

from forebay.fleet.agent.names import (
    CLUSTER_QUEUE,
    COHORT,
    FLAVOR,
    LOCAL_QUEUE,
    POOL_PREFIX,
    PRIORITY_CLASS,
    TENANT,
    made,
    own_name,
)
from forebay.fleet.kube import Json
from forebay.fleet.orders import PoolOrder, Work

# Kueue admits no pod that asks for a resource which its queue does not cover.
_UNLIMITED = {"cpu": "1M", "memory": "1Ei"}


def queue_objects(work: Work) -> Iterator[Json]:
    pools = {pool.name: pool for pool in work.pools}
    for pool in work.pools:
        name = own_name(pool.name)
        yield made(FLAVOR, name, spec={"nodeLabels": {POOL_PREFIX + pool.name: "true"}})
        yield made(COHORT, name, spec={"resourceGroups": _resources(pool, {"nominalQuota": pool.gpus})})
        for tier in pool.spec.tiers:
            yield made(PRIORITY_CLASS, own_name(pool.name, tier.name), value=tier.rank)
    for tenant in work.tenants:
        for limit in tenant.limits:
            name = own_name(tenant.name, limit.pool, limit.tier)
            yield made(CLUSTER_QUEUE, name, spec=_queue(pools[limit.pool], tenant.name, limit.gpus))
            for namespace in tenant.namespaces:
                yield made(LOCAL_QUEUE, own_name(limit.pool, limit.tier), namespace, spec={"clusterQueue": name})


def _queue(pool: PoolOrder, tenant: str, gpus: int) -> Json:
    scheduling = pool.spec.scheduling
    preemptible = [tier.rank for tier in pool.spec.tiers if tier.can_be_preempted]
    policy = scheduling.preemption.within_pool if preemptible else "Never"
    borrowing: Json = {"policy": policy} | ({"maxPriorityThreshold": max(preemptible)} if policy != "Never" else {})
    stops_to_preempt = scheduling.flavor_fungibility == "WhenCanPreempt"
    return {
        "cohortName": own_name(pool.name),
        "namespaceSelector": {"matchLabels": {TENANT: tenant}},
        "resourceGroups": _resources(pool, {"nominalQuota": 0, "borrowingLimit": gpus}),
        "preemption": {"reclaimWithinCohort": policy, "borrowWithinCohort": borrowing},
        "flavorFungibility": {"whenCanPreempt": "MayStopSearch" if stops_to_preempt else "TryNextFlavor"},
    }


def _resources(pool: PoolOrder, gpus: Json) -> list[Json]:
    resources = [{"name": pool.spec.hardware.resource} | gpus]
    resources += [{"name": name, "nominalQuota": amount} for name, amount in _UNLIMITED.items()]
    flavor = {"name": own_name(pool.name), "resources": resources}
    return [{"coveredResources": [each["name"] for each in resources], "flavors": [flavor]}]
