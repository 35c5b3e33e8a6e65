"""Defines the GPUPool resource, which groups the GPUs of one kind over several clusters."""

import re
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from forebay.fleet.resources.base import (
    ApiModel,
    Conditions,
    Money,
    Resource,
    Selector,
    Size,
    Text,
    Tier,
    condition_column,
    keyed_by,
    rules,
)
from forebay.fleet.resources.cluster import GPU, MIG, Region

_PRIORITIES: dict[Tier, int] = {"reserved": 1000, "on-demand": 100, "spot": 10}

Weight = Annotated[float, Field(ge=0, le=1000)]


class Hardware(ApiModel):
    gpu_model: Text
    """The GPU's name, such as A100-80GB. Each of its words with a digit has to be in a node's
    nvidia.com/gpu.product."""
    interconnect: Literal["nvlink", "pcie"] | None = None
    """A note for people to read. Nothing acts on it."""
    gpu_memory: Size | None = None
    """The memory of each GPU, for nodes that have no label nvidia.com/gpu.memory."""
    mig_profile: Annotated[str, Field(pattern=r"^[0-9]+g\.[0-9]+gb$", max_length=20)] | None = None
    """A MIG profile such as 3g.40gb. The pool then hands out these instances in place of whole GPUs."""

    @property
    def resource(self) -> str:
        return MIG + self.mig_profile if self.mig_profile else GPU

    def matches(self, product: str) -> bool:
        """Return whether a node's product is this GPU. NVIDIA's label for H100-SXM-80GB is NVIDIA-H100-80GB-HBM3."""
        wanted, found = (set(re.findall("[a-z0-9]+", text.lower())) for text in (self.gpu_model, product))
        return ({word for word in wanted if not word.isalpha()} or wanted) <= found


class Preemption(ApiModel):
    within_pool: Literal["LowerPriority", "Never"] = "LowerPriority"
    cross_pool: Literal["Never"] = "Never"


class FairSharing(ApiModel):
    model_config = rules(
        ("self.weight == 1", "weight has to be 1: tenants share a pool by their quotas and priorities")
    )

    weight: Annotated[int, Field(ge=0, le=1000)] = 1
    """Only 1 is allowed, since one weight for all the tenants of a pool would change nothing."""


class Scheduling(ApiModel):
    preemption: Preemption = Preemption()
    flavor_fungibility: Literal["WhenCanPreempt", "WhenCanBorrow"] = "WhenCanPreempt"
    """When Kueue stops looking for another flavour."""
    fair_sharing: FairSharing = FairSharing()


class Weights(ApiModel):
    """The weights of the parts of a cluster's score, each of which is from 0 to 1."""

    headroom: Weight = 1
    cache_hit: Weight = 2
    locality: Weight = 2
    fragmentation: Weight = 1
    cost: Weight = 1
    spread: Weight = 5


class PoolPlacement(ApiModel):
    weights: Weights = Weights()
    preferred_regions: Annotated[list[Region], Field(max_length=64)] = []
    """The regions for endpoints that name none, which is usually the workers' region."""


class PoolTier(ApiModel):
    name: Tier
    priority: Annotated[int, Field(ge=0, le=10**6)] | None = None
    """Unset, it is 1000 for reserved, 100 for on-demand and 10 for spot."""
    preemptible: bool | None = None
    """Unset, every tier but reserved is preemptible."""
    price_per_gpu_hour: Money = "0"

    @property
    def rank(self) -> int:
        return _PRIORITIES[self.name] if self.priority is None else self.priority

    @property
    def can_be_preempted(self) -> bool:
        return self.name != "reserved" if self.preemptible is None else self.preemptible


class PoolSpec(ApiModel):
    cluster_selector: Selector = Selector()
    hardware: Hardware
    scheduling: Scheduling = Scheduling()
    placement: PoolPlacement = PoolPlacement()
    tiers: Annotated[list[PoolTier], keyed_by("name", least=1, most=3)]

    def tier(self, name: str) -> PoolTier | None:
        return next((tier for tier in self.tiers if tier.name == name), None)


class PoolCluster(ApiModel):
    name: str
    total_gpus: int
    allocated_gpus: int
    available_gpus: int


class PoolStatus(ApiModel):
    total_gpus: int = 0
    allocated_gpus: int = 0
    available_gpus: int = 0
    """The GPUs that are healthy, and neither in use nor held for a replica."""
    clusters: list[PoolCluster] = []
    conditions: Conditions = []


class GPUPool(Resource):
    """One type of GPU over several clusters, with its tiers and prices."""

    plural = "gpupools"
    columns: ClassVar[dict[str, tuple[str, str]]] = {
        "Model": ("string", ".spec.hardware.gpuModel"),
        "GPUs": ("integer", ".status.totalGPUs"),
        "Allocated": ("integer", ".status.allocatedGPUs"),
        "Available": ("integer", ".status.availableGPUs"),
        "Ready": condition_column("Ready"),
    }

    spec: PoolSpec
    status: PoolStatus | None = None
