"""From a cluster's nodes and pods to what the hub is told of them. It is pure."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from typing import NamedTuple

from forebay.fleet.agent.names import ENDPOINT
from forebay.fleet.agent.pods import TOLERATED
from forebay.fleet.agent.scrape import Gpu, mean
from forebay.fleet.kube import Json
from forebay.fleet.resources.cluster import GPU, MIG, Devices, MigInstance, NodeReport, PodReport

# What clouds and node autoscalers put on a node that has a minute or two left.
_LAST_NOTICES = {
    "aws-node-termination-handler/spot-itn",
    "cloud.google.com/impending-node-termination",
    "karpenter.sh/disrupted",
    "ToBeDeletedByClusterAutoscaler",
}
_PRODUCT = "nvidia.com/gpu.product"
_MEMORY = "nvidia.com/gpu.memory"
_FAILING = {"CrashLoopBackOff", "ImagePullBackOff", "ErrImagePull", "CreateContainerConfigError", "InvalidImageName"}


class Inspected(NamedTuple):
    report: NodeReport
    faults: dict[str, str]
    """Why each pod has to leave, by NAMESPACE/NAME."""


def full_name(item: Json) -> str:
    return f"{item['metadata']['namespace']}/{item['metadata']['name']}"


def endpoint_of(pod: Json) -> str | None:
    name = pod["metadata"].get("labels", {}).get(ENDPOINT)
    return f"{pod['metadata']['namespace']}/{name}" if name else None


def steadied(node: Json, pods: Iterable[Json], before: Json | None) -> Json:
    """Return the node with the GPUs and product that it had, while a restart of its kubelet or labeller hides them."""
    held = _devices(node["status"].get("capacity", {})) | sum(map(_requests, pods), Counter[str]())
    known = {name: value for name, value in (before or node)["metadata"].get("labels", {}).items() if name == _PRODUCT}
    return node | {
        "metadata": node["metadata"] | {"labels": known | node["metadata"].get("labels", {})},
        "status": node["status"] | {"capacity": {name: str(count) for name, count in held.items()}},
    }


def is_short_of_gpus(node: Json) -> bool:
    """Return whether the node has lost GPUs. The device plugin takes an unhealthy one out of what is allocatable."""
    return _devices(node["status"].get("allocatable", {})) != _devices(node["status"].get("capacity", {}))


def inspect_node(node: Json, pods: Collection[Json], gpus: Collection[Gpu], *, has_long_been_short: bool) -> Inspected:
    """Return the report on a node and the `pods` on it. It is short of GPUs for a moment at each restart of its
    kubelet."""
    name, held = node["metadata"]["name"], {full_name(pod): _requests(pod) for pod in pods}
    totals, allocatable = (_devices(node["status"].get(part, {})) for part in ("capacity", "allocatable"))
    sick = [gpu for gpu in gpus if gpu.fault]
    faults = {gpu.pod: f"{name} {gpu.fault}" for gpu in sick if gpu.pod}
    missing = totals.total() - allocatable.total()
    shortage = f"has {missing} of its GPUs marked unhealthy" if missing > 0 else None
    # Without DCGM nothing says whose the unhealthy GPU is.
    fatal = _ending(node) or (shortage if has_long_been_short and missing > len(sick) else None)
    if fatal:
        faults = dict.fromkeys(held, f"{name} {fatal}")
    foreign = [held[full_name(pod)] for pod in pods if not endpoint_of(pod)]
    errors = [gpu.values["DEV_ECC_DBE_VOL_TOTAL"] for gpu in gpus if "DEV_ECC_DBE_VOL_TOTAL" in gpu.values]
    mebibytes = node["metadata"].get("labels", {}).get(_MEMORY, "")
    report = NodeReport(
        node_name=name,
        gpu_model=node["metadata"].get("labels", {}).get(_PRODUCT, ""),
        gpu_memory_bytes=int(mebibytes) * 2**20 if mebibytes.isdecimal() and len(mebibytes) < 10 else None,
        devices=[
            Devices(
                resource=resource,
                total=total,
                healthy=0
                if _ending(node)
                else max(min(allocatable[resource], total - len(sick) * (resource == GPU)), 0),
                allocated=sum(each[resource] for each in held.values()),
                foreign=sum(each[resource] for each in foreign),
            )
            for resource, total in sorted(totals.items())
        ],
        mig_instances=_instances(totals, held),
        problem=fatal or (sick[0].fault if sick else shortage) or _closing(node),
        avg_utilization=mean([gpu.utilization for gpu in gpus]),
        avg_memory_used=mean([gpu.memory_used for gpu in gpus]),
        avg_temperature=mean([gpu.values.get("DEV_GPU_TEMP") for gpu in gpus]),
        ecc_errors=int(sum(errors)) if errors else None,
    )
    return Inspected(report, faults)


def pod_reports(pods: Iterable[Json], faults: Mapping[str, str]) -> list[PodReport]:
    """Return a report on each pod that has a node, the oldest first."""
    reports = [
        PodReport(
            name=pod["metadata"]["name"],
            node=pod["spec"]["nodeName"],
            gpus=_requests(pod).total(),
            since=_condition(pod, "PodScheduled").get("lastTransitionTime") or pod["metadata"]["creationTimestamp"],
            ready=_condition(pod, "Ready").get("status") == "True",
            address=pod["status"].get("podIP"),
            fault=faults.get(full_name(pod)),
        )
        for pod in pods
        if pod["spec"].get("nodeName")
    ]
    return sorted(reports, key=lambda report: (report.since, report.name))


def unscheduled_seconds(pods: Iterable[Json], now: datetime) -> float:
    born = [pod["metadata"]["creationTimestamp"] for pod in pods if not pod["spec"].get("nodeName")]
    return round((now - datetime.fromisoformat(min(born))).total_seconds()) if born else 0


def pod_problem(pods: Iterable[Json]) -> str | None:
    for pod in pods:
        for container in pod["status"].get("containerStatuses", ()):
            if (waiting := container.get("state", {}).get("waiting", {})).get("reason") in _FAILING:
                return f"{pod['metadata']['name']} is in {waiting['reason']}: {waiting.get('message', '')}"[:500]
    return None


def _devices(amounts: Mapping[str, str]) -> Counter[str]:
    # The API server writes 1000 as 1k.
    counts = {
        name: int(text.replace("k", "000")) for name, text in amounts.items() if name == GPU or name.startswith(MIG)
    }
    return +Counter(counts)


def _requests(pod: Json) -> Counter[str]:
    def asked(container: Json) -> Counter[str]:
        return _devices(container.get("resources", {}).get("limits", {}))

    total = sum(map(asked, pod["spec"]["containers"]), Counter[str]())
    for container in pod["spec"].get("initContainers", ()):
        total = total + asked(container) if container.get("restartPolicy") == "Always" else total | asked(container)
    return total


def _condition(item: Json, kind: str) -> Json:
    return next((each for each in item["status"].get("conditions", ()) if each["type"] == kind), {})


def _ending(node: Json) -> str | None:
    if _condition(node, "Ready").get("status") != "True":
        return "is not ready"
    for taint in node["spec"].get("taints", ()):
        if taint["key"] in _LAST_NOTICES or taint["effect"] == "NoExecute":
            return f"is being taken away ({taint['key']})"
    return None


def _closing(node: Json) -> str | None:
    if node["spec"].get("unschedulable"):
        return "is cordoned"
    keys = [each["key"] for each in node["spec"].get("taints", ()) if each["effect"] == "NoSchedule"]
    return next((f"has the taint {key}" for key in keys if key not in TOLERATED), None)


def _instances(totals: Counter[str], held: Mapping[str, Counter[str]]) -> list[MigInstance]:
    instances = []
    for resource in sorted(name for name in totals if name.startswith(MIG)):
        holders = [pod for pod, requests in held.items() for _ in range(requests[resource])]
        for holder in [*holders, *[None] * (totals[resource] - len(holders))]:
            instances.append(
                MigInstance(profile=resource.removeprefix(MIG), allocated=bool(holder), allocated_to=holder)
            )
    return instances
