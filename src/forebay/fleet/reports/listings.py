"""The resources' statuses, as rows."""

from typing import Any

from forebay.errors import ConfigurationError
from forebay.fleet.kube import Kube, read_all
from forebay.fleet.resources.base import TIERS, Condition
from forebay.fleet.resources.cluster import ClusterStatus, GPUCluster
from forebay.fleet.resources.endpoint import EndpointStatus, InferenceEndpoint
from forebay.fleet.resources.pool import GPUPool, PoolStatus
from forebay.fleet.resources.quota import GPUTenantQuota, PoolUsage, QuotaStatus
from forebay.fleet.resources.report import GPU, Devices, NodeReport, Traffic

Row = dict[str, Any]


async def gpus(kube: Kube) -> list[Row]:
    rows = []
    for cluster in await read_all(kube, GPUCluster):
        groups: dict[str, list[tuple[NodeReport, Devices]]] = {}
        for node in cluster.report.nodes if cluster.report else ():
            for devices in node.devices:
                profile = "" if devices.resource == GPU else f" {devices.resource.partition('/')[2]}"
                groups.setdefault(node.gpu_model + profile, []).append((node, devices))
        is_lost = cluster.status and cluster.status.phase == "Lost"
        for model, found in sorted(groups.items()):
            used = [node.avg_utilization for node, _ in found if node.avg_utilization is not None]
            free = sum(max(each.healthy - each.allocated, 0) for node, each in found if not node.problem)
            counts = {name: sum(getattr(each, name) for _, each in found) for name in ("total", "healthy", "allocated")}
            percent = round(100 * sum(used) / len(used)) if used and not is_lost else None
            rest = {"available": 0 if is_lost else free, "utilization_percent": percent}
            rows.append({"cluster": cluster.name, "gpu_model": model} | counts | rest)
    return rows


async def clusters(kube: Kube) -> list[Row]:
    return [
        {
            "name": cluster.name,
            "region": cluster.spec.region,
            "phase": (status := cluster.status or ClusterStatus()).phase or "Pending",
            "gpus": status.total_gpus or 0,
            "healthy": status.healthy_gpus or 0,
            "allocated": status.allocated_gpus or 0,
            "heartbeat": cluster.report and cluster.report.time.isoformat(timespec="seconds"),
            "problem": _problem(status.conditions or [], "Healthy"),
        }
        for cluster in await read_all(kube, GPUCluster)
    ]


async def pools(kube: Kube) -> list[Row]:
    return [
        {
            "name": pool.name,
            "gpu_model": pool.spec.hardware.gpu_model,
            "clusters": [cluster.name for cluster in (pool.status or PoolStatus()).clusters],
            "gpus": (status := pool.status or PoolStatus()).total_gpus,
            "allocated": status.allocated_gpus,
            "available": status.available_gpus,
            "prices": {tier.name: tier.price_per_gpu_hour for tier in pool.spec.tiers},
            "problem": _problem(status.conditions, "Ready"),
        }
        for pool in await read_all(kube, GPUPool)
    ]


async def endpoints(kube: Kube, namespace: str) -> list[Row]:
    return [
        {
            "namespace": endpoint.metadata.namespace,
            "name": endpoint.name,
            "model": endpoint.spec.model.name,
            "gpus_each": endpoint.spec.resources.gpu_count,
            "ready": (status := endpoint.status or EndpointStatus()).ready_replicas,
            "replicas": status.total_replicas,
            "phase": status.phase,
            "clusters": [each.cluster for each in status.placed_on],
            "first_token_seconds": (traffic := status.traffic or Traffic()).first_token_seconds,
            "tokens_per_second": traffic.tokens_per_second,
            "problem": _problem(status.conditions, "Admitted", "Placed", "EndpointReady"),
        }
        for endpoint in await read_all(kube, InferenceEndpoint, namespace)
    ]


async def quota(kube: Kube, tenant: str | None) -> list[Row]:
    quotas = [each for each in await read_all(kube, GPUTenantQuota) if tenant in (None, each.spec.tenant)]
    if tenant and not quotas:
        raise ConfigurationError(f"No GPUTenantQuota has the tenant {tenant}")
    rows = []
    for each in quotas:
        status, budget = each.status or QuotaStatus(), each.spec.budget
        money = {
            "spend": status.current_month_spend,
            "projected": status.projected_month_spend,
            "budget": budget and budget.max_monthly_spend,
            "problem": _problem(status.conditions, "Accepted", "WithinBudget"),
        }
        for pool in [pool.pool_ref for pool in each.spec.pools] or [""]:
            used = dict(status.current_usage.get(pool, PoolUsage())).values()
            tiers = {
                tier.replace("-", "_"): {"used": count, "limit": each.spec.limit(pool, tier)}
                for tier, count in zip(TIERS, used, strict=True)
            }
            rows.append({"tenant": each.spec.tenant, "pool": pool} | tiers | money)
    return rows


def _problem(conditions: list[Condition], *kinds: str) -> str | None:
    return next(
        (each.message or each.reason for each in conditions if each.type in kinds and each.status == "False"), None
    )
