"""Defines the InferenceEndpoint resource, with which a tenant asks for a model to be served."""

from datetime import datetime
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from forebay.fleet.resources.base import (
    ApiModel,
    Conditions,
    Duration,
    Name,
    ObjectName,
    Resource,
    Size,
    Tier,
    condition_column,
    keyed_by,
    rules,
    seconds,
)
from forebay.fleet.resources.cluster import LogTail, Region, Traffic

LOGS_ANNOTATION = "forebay.dev/logs-asked-at"

# Neither can pass for a flag, or for the $(VARIABLE) that Kubernetes expands in arguments.
ModelName = Annotated[str, Field(pattern="^[a-zA-Z0-9][-a-zA-Z0-9_./:@]*$", max_length=256)]
Revision = Annotated[str, Field(pattern="^[a-zA-Z0-9][-a-zA-Z0-9_./]*$", max_length=128)]
Cores = (
    Annotated[int, Field(ge=1)] | Annotated[str, Field(pattern=r"^([1-9][0-9]{0,6}m|[1-9][0-9]{0,3}(\.[0-9]{1,3})?)$")]
)
Hostname = Annotated[
    str, Field(pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$", max_length=253)
]
Phase = Literal["Pending", "Downloading", "Running", "Scaling", "Failed"]


class ModelSource(ApiModel):
    model_config = rules(
        ("self.source != 'huggingface' || !has(self.uri)", "a model from huggingface has a name and no uri"),
        ("self.source != 's3' || !has(self.uri) || self.uri.startsWith('s3://')", "uri has to start with s3://"),
        (
            "self.source != 'local' || !has(self.uri) || self.uri.matches('^pvc://[a-z0-9][-.a-z0-9]*(/|$)')",
            "uri has to be pvc://CLAIM/PATH",
        ),
    )

    source: Literal["huggingface", "s3", "oci", "local"]
    name: ModelName
    """The name by which jobs ask for the model."""
    revision: Revision = "main"
    uri: ModelName | None = None
    """s3://BUCKET/PATH, an image, or pvc://CLAIM/PATH. Unset, s3://NAME, the image NAME, or pvc://models/NAME."""
    secret_ref: ObjectName | None = None
    """A Secret beside the pods, with variables such as HF_TOKEN or AWS_ACCESS_KEY_ID. For oci, the pull secret."""
    weights_size: Size | None = None
    """The size of the weights in GPU memory, such as 35Gi. Unset, it is worked out from a name like Llama-70B-AWQ."""


class Engine(ApiModel):
    # The ledger holds every spec.
    model_config = rules(
        ("!has(self.args) || self.args.map(arg, size(arg)).sum() <= 4096", "args are over 4,096 characters")
    )

    runtime: Literal["vllm"] = "vllm"
    version: Annotated[str, Field(pattern="^[a-zA-Z0-9_][-a-zA-Z0-9_.]*$", max_length=128)] | None = None
    """The tag of the GPU image. Unset, that of the agent's setting fleet.image."""
    args: Annotated[list[Annotated[str, Field(max_length=4096)]], Field(max_length=64)] = []


class Resources(ApiModel):
    gpu_pool: Name
    gpu_count: Annotated[int, Field(ge=1, le=72)]
    """The GPUs of each replica, which are all on one node."""
    tier: Tier
    memory: Size | None = None
    """The memory of each replica. Unset, it is 32Gi for each GPU."""
    cpu: Cores | None = None
    """The cores of each replica. Unset, there are 4 for each GPU."""


class Metric(ApiModel):
    model_config = rules(
        (
            "self.type == 'timeToFirstToken' ? type(self.target) == string : type(self.target) == int",
            "the target of timeToFirstToken is a time such as 200ms, and that of the others a whole number",
        ),
        (
            "self.type != 'gpuUtilization' || type(self.target) != int || self.target <= 100",
            "gpuUtilization is a percentage",
        ),
    )

    type: Literal["requestQueueDepth", "gpuUtilization", "timeToFirstToken"]
    target: Annotated[int, Field(ge=1)] | Duration

    @property
    def number(self) -> float:
        return seconds(self.target) if isinstance(self.target, str) else self.target


class Scaling(ApiModel):
    model_config = rules(
        ("!has(self.maxReplicas) || self.maxReplicas >= self.minReplicas", "maxReplicas is below minReplicas"),
        ("self.minReplicas > 0 || self.scaleToZero", "minReplicas of 0 needs scaleToZero"),
    )

    min_replicas: Annotated[int, Field(ge=0, le=1000)] = 1
    max_replicas: Annotated[int, Field(ge=1, le=1000)] | None = None
    """The most replicas. Unset, it is the same as minReplicas."""
    metrics: Annotated[list[Metric], keyed_by("type", most=3)] = []
    scale_down_delay: Duration = "5m"
    scale_to_zero: bool = False
    """Stop the pods when no job wants the model. Their GPUs are still held, and are not charged for."""

    @property
    def needed(self) -> int:
        return max(self.min_replicas, 1)

    @property
    def most(self) -> int:
        return self.max_replicas or self.needed


class Routing(ApiModel):
    model_config = rules(
        ("self.strategy == 'least-loaded'", "strategy is not for an endpoint: set routing.strategy on the workers")
    )

    strategy: Literal["least-loaded", "round-robin", "sticky"] = "least-loaded"
    """Only least-loaded is allowed, which is the default of the workers' own setting routing.strategy."""
    max_concurrent_requests: Annotated[int, Field(ge=1, le=10**5)] = 256
    """How many requests each replica runs at once."""
    timeout: Duration = "300s"
    """The time limit of a request that comes through a route."""


class RateLimit(ApiModel):
    requests_per_minute: Annotated[int, Field(ge=1, le=10**9)]


class Auth(ApiModel):
    type: Literal["bearer", "api-key"] = "bearer"
    """With either type, callers send `Authorization: Bearer KEY`."""
    secret_ref: ObjectName
    """A Secret beside the pods, with the key as `api-key`."""


class Ingress(ApiModel):
    model_config = rules(
        ("!self.enabled || (has(self.hostname) && has(self.auth))", "an ingress needs a hostname and auth"),
        ("!has(self.rateLimit)", "rateLimit cannot be applied: limit tenants at Forebay's gateway, or at your Gateway"),
    )

    enabled: bool = False
    hostname: Hostname | None = None
    tls: bool = True
    rate_limit: RateLimit | None = None
    """This is refused, since the Gateway API has no rate limits."""
    auth: Auth | None = None


class Preferences(ApiModel):
    preferred_regions: Annotated[list[Region], Field(max_length=64)] = []


class EndpointSpec(ApiModel):
    model: ModelSource
    engine: Engine = Engine()
    resources: Resources
    scaling: Scaling = Scaling()
    routing: Routing = Routing()
    ingress: Ingress = Ingress()
    placement: Preferences = Preferences()

    @property
    def needed_gpus(self) -> int:
        return self.scaling.needed * self.resources.gpu_count

    @property
    def hostname(self) -> str | None:
        return self.ingress.hostname if self.ingress.enabled else None


class PlacedOn(ApiModel):
    cluster: str
    replicas: int
    """The replicas that have a node, or a place held for them."""
    ready_replicas: int = 0
    max_replicas: int
    """How far KEDA may go there."""
    gpu_utilization: float | None = None


class Move(ApiModel):
    time: datetime
    reason: str
    message: str


class EndpointStatus(ApiModel):
    phase: Phase = "Pending"
    tenant: str | None = None
    ready_replicas: int = 0
    total_replicas: int = 0
    placed_on: list[PlacedOn] = []
    endpoint: str | None = None
    """The URL of its ingress."""
    model_loaded: bool = False
    traffic: Traffic | None = None
    moves: list[Move] = []
    """The last ten moves between clusters."""
    logs: list[LogTail] | None = None
    """The ends of the logs, which are here only while `forebay fleet logs` asks for them."""
    conditions: Conditions = []


class InferenceEndpoint(Resource):
    """A model that a tenant wants served."""

    plural = "inferenceendpoints"
    is_namespaced = True
    columns: ClassVar[dict[str, tuple[str, str]]] = {
        "Model": ("string", ".spec.model.name"),
        "Phase": ("string", ".status.phase"),
        "Ready": ("integer", ".status.readyReplicas"),
        "Replicas": ("integer", ".status.totalReplicas"),
        "Reason": condition_column("EndpointReady", "reason"),
    }

    spec: EndpointSpec
    status: EndpointStatus | None = None

    @property
    def key(self) -> str:
        return f"{self.metadata.namespace}/{self.name}"
