"""The GPUCluster resource, whose status has the heartbeat of its agent: all that the hub knows of the cluster."""

from typing import Annotated, ClassVar, Literal

from pydantic import AwareDatetime, ConfigDict, Field

from forebay.fleet.resources.base import ApiModel, Conditions, Gpus, Resource, condition_column

GPU = "nvidia.com/gpu"
MIG = "nvidia.com/mig-"

CacheState = Literal["Pending", "Downloading", "Ready", "Failed"]

Region = Annotated[str, Field(max_length=63)]
Cidr = Annotated[str, Field(pattern="^[0-9a-fA-F.:]+/[0-9]{1,3}$", max_length=43)]


class Devices(ApiModel):
    """A node's whole GPUs, or its MIG instances of one profile."""

    resource: str
    total: Gpus
    healthy: Gpus
    allocated: Gpus = 0
    foreign: Gpus = 0
    """The allocated devices that pods outside the fleet hold."""


class MigInstance(ApiModel):
    profile: str
    allocated: bool = False
    allocated_to: str | None = None


class NodeReport(ApiModel):
    node_name: str
    gpu_model: str = ""
    gpu_memory_bytes: int | None = None
    """The memory of each GPU, by NVIDIA's label."""
    devices: list[Devices] = []
    mig_instances: list[MigInstance] = []
    problem: str | None = None
    """Why it takes no new replica."""
    avg_utilization: float | None = None
    avg_memory_used: float | None = None
    avg_temperature: float | None = None
    ecc_errors: int | None = None


class PodReport(ApiModel):
    """A replica that has a node."""

    name: str
    node: str
    gpus: Gpus
    since: AwareDatetime
    ready: bool = False
    address: Annotated[str, Field(pattern="^[0-9a-fA-F.:]+$")] | None = None
    fault: str | None = None
    """Why it has to leave its node."""


class Traffic(ApiModel):
    running: float = 0
    waiting: float = 0
    requests_per_second: float = 0
    errors_per_second: float = 0
    tokens_per_second: float = 0
    first_token_seconds: float | None = None
    gpu_utilization: float | None = None


class LogTail(ApiModel):
    pod: str
    lines: list[str] = []
    """The lines, each of which starts with its time."""
    problem: str | None = None


class EndpointReport(ApiModel):
    key: str
    """The endpoint, as NAMESPACE/NAME."""
    pods: list[PodReport] = []
    unscheduled_seconds: float = 0
    """The longest that a pod has been waiting for a node."""
    problem: str | None = None
    traffic: Traffic = Traffic()
    logs: list[LogTail] | None = None


class CachedModel(ApiModel):
    cache: str
    namespace: str
    name: str
    revision: str
    state: CacheState


class Report(ApiModel):
    """The agent's latest heartbeat."""

    model_config = ConfigDict(json_schema_extra={"x-kubernetes-map-type": "atomic"})

    time: AwareDatetime
    """When it was sent, by the agent's clock."""
    nodes: list[NodeReport] = []
    endpoints: list[EndpointReport] = []
    cached_models: list[CachedModel] = []
    pending_workloads: int = 0
    admitted_workloads: int = 0
    problems: list[str] = []

    def count(self, field: Literal["total", "healthy", "allocated"]) -> int:
        """Return a count over whole GPUs, leaving out MIG instances."""
        return sum(getattr(each, field) for node in self.nodes for each in node.devices if each.resource == GPU)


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
