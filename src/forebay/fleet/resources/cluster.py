"""The GPUCluster resource."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from forebay.fleet.resources.base import ApiModel, Conditions, Resource, condition_column
from forebay.fleet.resources.report import Report

Region = Annotated[str, Field(max_length=63)]
Cidr = Annotated[str, Field(pattern="^[0-9a-fA-F.:]+/[0-9]{1,3}$", max_length=43)]


class ClusterSpec(ApiModel):
    region: Region = ""
    cost_factor: Annotated[float, Field(ge=0.01, le=100)] = 1
    """What a GPU costs you here, against the other clusters. It steers placement, and changes no tenant's price."""
    gateway_url: Annotated[str, Field(pattern=r"^https?://[-a-zA-Z0-9.:\[\]]+$", max_length=300)] | None = None
    """Where workers reach this cluster's Gateway. Unset, they call each pod at its own address."""
    worker_cidrs: Annotated[list[Cidr], Field(max_length=64)] = []
    """The addresses of workers outside this cluster that call its pods directly."""


class ClusterStatus(ApiModel):
    phase: Literal["Pending", "Ready", "Degraded", "Lost"] | None = None
    total_gpus: int | None = None
    healthy_gpus: int | None = None
    allocated_gpus: int | None = None
    conditions: Conditions | None = None
    report: Report | None = None


class GPUCluster(Resource):
    """A Kubernetes cluster with GPUs and an agent."""

    plural = "gpuclusters"
    columns: ClassVar[dict[str, tuple[str, str]]] = {
        "Region": ("string", ".spec.region"),
        "Phase": ("string", ".status.phase"),
        "GPUs": ("integer", ".status.totalGPUs"),
        "Healthy": ("integer", ".status.healthyGPUs"),
        "Allocated": ("integer", ".status.allocatedGPUs"),
        "Reason": condition_column("Healthy", "reason"),
        "Heartbeat": ("date", ".status.report.time"),
    }

    spec: ClusterSpec = ClusterSpec()
    status: ClusterStatus | None = None

    @property
    def report(self) -> Report | None:
        return self.status.report if self.status else None
