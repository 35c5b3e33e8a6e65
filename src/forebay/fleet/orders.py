"""All that the hub wants of one cluster. It is a Secret on the hub, since it holds the servers' keys."""

from pydantic import Field

from forebay.fleet.resources.base import ApiModel, Tier
from forebay.fleet.resources.cache import Storage, WantedModel
from forebay.fleet.resources.endpoint import EndpointSpec
from forebay.fleet.resources.pool import PoolSpec

PORT = 8000
"""The port of every server."""
FIELD = "orders.json.gz"


def secret_name(cluster: str) -> str:
    return f"orders-{cluster}"


class PoolOrder(ApiModel):
    name: str
    spec: PoolSpec
    gpus: int
    """All the GPUs that the pool has in this cluster."""


class Limit(ApiModel):
    pool: str
    tier: Tier
    gpus: int


class TenantOrder(ApiModel):
    name: str
    namespaces: list[str]
    limits: list[Limit]


class EndpointOrder(ApiModel):
    namespace: str
    name: str
    spec: EndpointSpec
    floor: int
    ceiling: int
    """KEDA scales between `floor` and this."""
    api_key: str = Field(repr=False)
    cache: str | None = None
    evict: list[str] = []
    """Pods that have to give up their GPUs."""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"


class CacheOrder(ApiModel):
    name: str
    namespace: str
    models: list[WantedModel]
    storage: Storage


class Work(ApiModel):
    """The part of the orders that decides the cluster's objects."""

    worker_cidrs: list[str] = []
    pools: list[PoolOrder] = []
    tenants: list[TenantOrder] = []
    endpoints: list[EndpointOrder] = []
    caches: list[CacheOrder] = []


class Orders(ApiModel):
    work: Work = Work()
    backlog: dict[str, int] = {}
    """By endpoint, this cluster's part of the jobs that wait in Redis."""
    backlog_minute: int = 0
    """When that was read. If it stops changing, the operator or its Redis is down."""
    logs: list[str] = []
    """The endpoints whose logs someone is waiting for."""
