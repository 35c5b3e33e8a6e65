"""A hub with no API server, and its resources."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial

from forebay.fleet.hub import metering
from forebay.fleet.hub.decide import decide
from forebay.fleet.hub.identity import requester_of, stamp
from forebay.fleet.hub.keys import Keys
from forebay.fleet.hub.ledger import Ledger
from forebay.fleet.hub.policy import Policy
from forebay.fleet.hub.snapshot import Snapshot
from forebay.fleet.hub.status.resources import Statuses
from forebay.fleet.packing import pack, unpack
from forebay.fleet.resources.cluster import GPUCluster
from forebay.fleet.resources.endpoint import InferenceEndpoint
from forebay.fleet.resources.pool import GPUPool
from forebay.fleet.resources.quota import GPUTenantQuota
from tests.support.processes import ROOT

START = datetime(2026, 1, 31, 22, tzinfo=UTC)
KEYS = Keys(b"root", b"", b"")
SHIPPED = {"tenants.cedar": (ROOT / "k8s/fleet/hub/tenants.cedar").read_text()}
TIERS = [{"name": "on-demand", "pricePerGPUHour": "2"}, {"name": "spot", "pricePerGPUHour": "1"}]
POOL = GPUPool(metadata={"name": "pool"}, spec={"hardware": {"gpuModel": "H100"}, "tiers": TIERS})


def cluster(name="east", *, at=START, pods=(), gpu_memory=None, **spec):
    node = {
        "nodeName": "n",
        "gpuModel": "NVIDIA-H100",
        "gpuMemoryBytes": gpu_memory,
        "devices": [{"resource": "nvidia.com/gpu", "total": 8, "healthy": 8}],
    }
    running = [
        {"name": pod, "node": "n", "gpus": 2, "since": START, "ready": True, "address": "fd00::1"} for pod in pods
    ]
    report = {"time": at, "nodes": [node], "endpoints": [{"key": "a/x", "pods": running}]}
    return GPUCluster(metadata={"name": name}, spec=spec, status={"report": report})


def quota(tenant, *, gpus=4, namespace=None, **spec):
    pools = [{"poolRef": "pool", "onDemand": {"maxGPUs": gpus}}]
    return GPUTenantQuota(
        metadata={"name": tenant}, spec={"tenant": tenant, "namespaces": [namespace or tenant], "pools": pools} | spec
    )


def endpoint(key="a/x", *, gpus=2, groups=None, generation=1, keys=KEYS, **parts):
    namespace, name = key.split("/")
    metadata = {"namespace": namespace, "name": name, "uid": key, "generation": generation}
    user = {"username": "u", "groups": groups or [f"forebay:tenant:{namespace}"]}
    spec = {
        "model": {"source": "huggingface", "name": "m"},
        "resources": {"gpuPool": "pool", "gpuCount": gpus, "tier": "on-demand"},
    }
    return InferenceEndpoint(
        metadata=metadata | {"annotations": stamp(keys, user, None, {"metadata": metadata})}, spec=spec | parts
    )


class Hub:
    """Each pass starts from the stored ledger alone, as after a restart."""

    def __init__(self, **changes):
        self.snapshot = replace(Snapshot([cluster()], [POOL], [quota("a"), quota("b")], [], [], SHIPPED), **changes)
        self.ledger = Ledger()

    def turn(self, now=START, **changes):
        holders = {key.partition("/")[0]: entry.tenant for key, entry in self.ledger.entries.items()}
        snapshot = self.snapshot = replace(self.snapshot, holders=holders, **changes)
        ledger = metering.meter(snapshot, unpack(Ledger, pack(self.ledger), "it"), now, is_billed=True)
        ledger = metering.write_billing_events(snapshot, ledger, now, timedelta(hours=1))
        self.decision = decide(snapshot, ledger, Policy(snapshot.policies), partial(requester_of, keys=KEYS), now, 60)
        self.ledger = self.decision.ledger
        self.statuses = {
            (type(subject), subject.name): status
            for subject, status in Statuses(snapshot, self.decision, now, set()).all()
        }
        return {key: refusal.reason for key, refusal in self.decision.refusals.items()}
