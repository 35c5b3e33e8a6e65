"""From the ledger to each agent's orders, and to the list of servers that the workers follow."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Collection, Mapping

from forebay.fleet import orders as order
from forebay.fleet.hub.keys import Keys
from forebay.fleet.hub.ledger import Entry, Ledger
from forebay.fleet.hub.redis_sync import Backlog
from forebay.fleet.hub.snapshot import Snapshot, devices_in
from forebay.fleet.kube import NAMESPACE, SECRET, Json, Kube
from forebay.fleet.packing import pack
from forebay.fleet.resources.base import TIERS
from forebay.fleet.resources.cluster import GPUCluster
from forebay.queue.directory import Listing

_LABEL = "forebay.dev/orders-for"


def orders_for(
    snapshot: Snapshot, ledger: Ledger, keys: Keys, backlog: Backlog, logs: Collection[str]
) -> dict[str, order.Orders]:
    """Return each cluster's orders. `logs` are the endpoints whose logs are wanted."""
    endpoints: defaultdict[str, list[order.EndpointOrder]] = defaultdict(list)
    parts: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for key, entry in ledger.entries.items():
        namespace, name = key.split("/")
        whole = sum(share.ceiling for share in entry.shares.values())
        for cluster, share in entry.shares.items():
            endpoints[cluster].append(
                order.EndpointOrder(
                    namespace=namespace,
                    name=name,
                    spec=entry.spec,
                    api_key=keys.server_key(entry.uid),
                    **share.model_dump(exclude={"has_preempted"}),
                )
            )
            if backlog.jobs.get(key):
                parts[cluster][key] = math.ceil(backlog.jobs[key] * share.ceiling / whole)
    return {
        cluster.name: order.Orders(
            work=_work(snapshot, cluster, endpoints[cluster.name]),
            backlog=parts[cluster.name],
            backlog_minute=backlog.minute,
            logs=[each.key for each in endpoints[cluster.name] if each.key in logs],
        )
        for cluster in snapshot.clusters
    }


def _work(snapshot: Snapshot, cluster: GPUCluster, endpoints: list[order.EndpointOrder]) -> order.Work:
    pools = [
        order.PoolOrder(name=pool.name, spec=pool.spec, gpus=sum(each.total for _, each in devices_in(pool, cluster)))
        for pool in snapshot.pools_at[cluster.name]
    ]
    tenants = []
    for name, quota in snapshot.tenant.items():
        limits = [
            order.Limit(pool=pool.name, tier=tier, gpus=gpus)
            for pool in pools
            for tier in TIERS
            if pool.spec.tier(tier) and (gpus := quota.limit(pool.name, tier))
        ]
        if limits:
            tenants.append(order.TenantOrder(name=name, namespaces=quota.namespaces, limits=limits))
    caches = [
        order.CacheOrder(name=cache.name, namespace=namespace, models=cache.spec.models, storage=cache.spec.storage)
        for cache in snapshot.caches
        for tenant in tenants
        for namespace in tenant.namespaces
        if cache.is_for(cluster, namespace)
    ]
    return order.Work(
        worker_cidrs=cluster.spec.worker_cidrs, pools=pools, tenants=tenants, endpoints=endpoints, caches=caches
    )


async def read_sent(kube: Kube) -> dict[str, Json]:
    return {
        each["metadata"]["labels"][_LABEL]: each for each in await kube.items(SECRET, NAMESPACE, labelSelector=_LABEL)
    }


async def send(kube: Kube, sent: Mapping[str, Json], orders: Mapping[str, order.Orders]) -> None:
    """Write the orders that differ from `sent`, which was read before the commit so that a stale operator fails.

    A cluster that is no longer registered is told to run nothing. An agent that finds no orders changes nothing.
    """
    writes = []
    for cluster in {*sent, *orders}:
        data = {order.FIELD: pack(orders.get(cluster, order.Orders()))}
        if sent.get(cluster, {}).get("data") != data:
            secret = SECRET.new(
                order.secret_name(cluster), NAMESPACE, metadata={"labels": {_LABEL: cluster}}, data=data
            )
            writes.append(kube.swap(sent.get(cluster), secret))
    await asyncio.gather(*writes)


def listing(snapshot: Snapshot, ledger: Ledger, keys: Keys) -> Listing:
    servers: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for key, entry in ledger.entries.items():
        servers[entry.tenant] |= dict.fromkeys(_urls(snapshot, key, entry), keys.server_key(entry.uid))
    return servers


def _urls(snapshot: Snapshot, key: str, entry: Entry) -> list[str]:
    urls = []
    for cluster, share in entry.shares.items():
        for pod in snapshot.sighting(key, cluster).pods:
            if pod.ready and pod.address and pod.name not in share.evict:
                gateway = snapshot.cluster[cluster].spec.gateway_url
                host = f"[{pod.address}]" if ":" in pod.address else pod.address
                urls.append(f"{gateway}/{key}/server" if gateway else f"http://{host}:{order.PORT}")
    return urls
