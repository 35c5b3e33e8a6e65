"""Reads the resources' statuses as rows, and an endpoint's logs, which are asked for on it and come in its status."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from forebay.errors import ConfigurationError
from forebay.fleet.kube import Kind, Kube, KubeError, KubeUnreachable, read_all
from forebay.fleet.resources.base import TIERS, Condition
from forebay.fleet.resources.cluster import GPU, ClusterStatus, Devices, GPUCluster, LogTail, NodeReport, Traffic
from forebay.fleet.resources.endpoint import LOGS_ANNOTATION, EndpointStatus, InferenceEndpoint
from forebay.fleet.resources.pool import GPUPool, PoolStatus
from forebay.fleet.resources.quota import GPUTenantQuota, PoolUsage, QuotaStatus

Row = dict[str, Any]

_KIND = Kind.of(InferenceEndpoint)
_PATIENCE_SECONDS = 60
_ASK_AGAIN_SECONDS = 30
_LOOK_SECONDS = 0.5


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


async def lines(kube: Kube, namespace: str, name: str, *, follow: bool) -> AsyncIterator[dict[str, str | None]]:
    last_heard, ask_at = time.monotonic(), 0.0
    shown: set[tuple[str, str]] = set()
    while True:
        if time.monotonic() >= ask_at:
            ask = {"metadata": {"annotations": {LOGS_ANNOTATION: secrets.token_hex(4)}}}
            await kube.merge(_KIND, name, namespace, ask)
            ask_at = time.monotonic() + _ASK_AGAIN_SECONDS
        if (tails := await _tails(kube, namespace, name, follow=follow)) is not None:
            last_heard = time.monotonic()
            there = [
                (tail.pod, line) for tail in tails for line in tail.lines or [f" {tail.problem}"] * bool(tail.problem)
            ]
            for pod, line in sorted(
                (each for each in there if each not in shown), key=lambda each: each[1].partition(" ")[0]
            ):
                stamp, _, text = line.partition(" ")
                yield {"pod": pod, "time": stamp or None, "line" if stamp else "problem": text}
            if not follow:
                return
            shown = set(there) or shown
        elif time.monotonic() - last_heard > _PATIENCE_SECONDS:
            raise KubeUnreachable(f"No logs came in {_PATIENCE_SECONDS} s. See whether the operator and the agent run.")
        await asyncio.sleep(_LOOK_SECONDS)


async def _tails(kube: Kube, namespace: str, name: str, *, follow: bool) -> list[LogTail] | None:
    found = await kube.get(_KIND, name, namespace)
    if found is None:
        raise KubeError(f"The endpoint {name} has been deleted")
    status = InferenceEndpoint.model_validate(found).status
    if status and not status.placed_on:
        if not follow:
            raise KubeError(f"The endpoint {name} has no replica. `forebay fleet endpoints` says why.")
        return []
    return status.logs if status else None
