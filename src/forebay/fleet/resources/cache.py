"""Defines the ModelCache resource, which names models for clusters to fetch ahead."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from forebay.fleet.resources.base import (
    ApiModel,
    Conditions,
    NamespaceName,
    ObjectName,
    Resource,
    Selector,
    Size,
    condition_column,
)
from forebay.fleet.resources.cluster import CacheState
from forebay.fleet.resources.endpoint import ModelName, Revision


class WantedModel(ApiModel):
    name: ModelName
    source: Literal["huggingface"] = "huggingface"
    revision: Revision = "main"
    secret_ref: ObjectName | None = None
    """A Secret with HF_TOKEN, in each of the namespaces."""


class Storage(ApiModel):
    type: Literal["pvc"] = "pvc"
    storage_class: ObjectName | None = None
    """It has to offer ReadWriteMany."""
    size: Size = "100Gi"


class CacheSpec(ApiModel):
    cluster_selector: Selector = Selector()
    models: Annotated[list[WantedModel], Field(min_length=1, max_length=64)]
    storage: Storage = Storage()
    namespaces: Annotated[list[NamespaceName], Field(max_length=256)] = []
    """Each gets a copy, as a pod can only mount a claim of its own namespace. Unset, all tenants' in the cluster."""


class CacheCopy(ApiModel):
    cluster: str
    namespace: str
    model: str
    state: CacheState


class CacheStatus(ApiModel):
    phase: CacheState = "Pending"
    copies: list[CacheCopy] = []
    conditions: Conditions = []


class ModelCache(Resource):
    """Weights to fetch ahead of the endpoints that will use them."""

    plural = "modelcaches"
    columns: ClassVar[dict[str, tuple[str, str]]] = {
        "Phase": ("string", ".status.phase"),
        "Copies": condition_column("Ready", "message"),
    }

    spec: CacheSpec
    status: CacheStatus | None = None

    def is_for(self, cluster: Resource, namespace: str) -> bool:
        is_chosen = self.spec.cluster_selector.matches(cluster.metadata.labels)
        return is_chosen and namespace in (self.spec.namespaces or [namespace])
