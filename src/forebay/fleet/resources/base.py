"""What all the resources have in common.

A rule belongs in a field's constraints or in `rules`, never in a Python validator: the API server would accept what
the operator then cannot read.
"""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field

GROUP = "forebay.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"

# Short enough that the names made from it fit the 63 characters of a label, KEDA's prefix included.
NAME_PATTERN = "^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$"
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_BYTES = {"M": 10**6, "G": 10**9, "T": 10**12, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}

Name = Annotated[str, Field(pattern=NAME_PATTERN, max_length=40)]
NamespaceName = Annotated[str, Field(pattern="^[a-z0-9]([-a-z0-9]*[a-z0-9])?$", max_length=63)]
ObjectName = Annotated[str, Field(pattern="^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$", max_length=253)]
Text = Annotated[str, Field(min_length=1, max_length=256)]
Money = Annotated[str, Field(pattern=r"^[0-9]{1,12}(\.[0-9]{1,6})?$")]
Duration = Annotated[str, Field(pattern="^[1-9][0-9]{0,4}(ms|s|m|h)$")]
Size = Annotated[str, Field(pattern=r"^[1-9][0-9]{0,8}(\.[0-9]{1,3})?(M|G|T|Mi|Gi|Ti)$")]
Gpus = Annotated[int, Field(ge=0, le=10**6)]
Tier = Literal["reserved", "on-demand", "spot"]
TIERS: tuple[Tier, ...] = get_args(Tier)


def seconds(duration: str) -> float:
    unit = duration.lstrip("0123456789")
    return int(duration.removesuffix(unit)) * _UNITS[unit]


def size_in_bytes(size: str) -> float:
    unit = size.lstrip("0123456789.")
    return float(size.removesuffix(unit)) * _BYTES[unit]


def _camel_case(name: str) -> str:
    words = {"gpu": "GPU", "gpus": "GPUs", "cidrs": "CIDRs"}
    return re.sub(r"_([a-z]+)", lambda match: words.get(match[1], match[1].title()), name)


def rules(*checks: tuple[str, str]) -> ConfigDict:
    """Return validation rules. Each is an expression in CEL, which the API server checks, and its message."""
    listed: list[Any] = [{"rule": rule, "message": message} for rule, message in checks]
    return ConfigDict(json_schema_extra={"x-kubernetes-validations": listed})


def keyed_by(key: str, *, least: int = 0, most: int = 64) -> Any:
    """Mark a list in which the API server lets no key stand twice."""
    extra: dict[str, Any] = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]}
    return Field(min_length=least or None, max_length=most, json_schema_extra=extra)


class ApiModel(BaseModel):
    model_config = ConfigDict(
        alias_generator=_camel_case, populate_by_name=True, frozen=True, use_attribute_docstrings=True
    )

    def wire(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


class Metadata(ApiModel):
    name: str
    namespace: str = ""
    uid: str = ""
    generation: int = 0
    resource_version: str = ""
    creation_timestamp: str = ""
    deletion_timestamp: str | None = None
    finalizers: list[str] = []
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class Condition(ApiModel):
    type: str
    status: Literal["True", "False"]
    reason: str
    message: str = ""
    last_transition_time: datetime
    observed_generation: int = 0


Conditions = Annotated[list[Condition], keyed_by("type")]


class Requirement(ApiModel):
    key: Text
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: list[str] = []

    def holds_for(self, labels: Mapping[str, str]) -> bool:
        is_there = (
            self.key in labels if self.operator.endswith(("Exists", "Exist")) else labels.get(self.key) in self.values
        )
        return is_there == (self.operator in ("In", "Exists"))


class Selector(ApiModel):
    """Chooses clusters by the labels of their GPUCluster. An empty one chooses all."""

    match_labels: dict[str, str] = {}
    match_expressions: list[Requirement] = []

    def matches(self, labels: Mapping[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(
            each.holds_for(labels) for each in self.match_expressions
        )


class Resource(ApiModel):
    plural: ClassVar[str]
    is_namespaced: ClassVar[bool] = False
    columns: ClassVar[dict[str, tuple[str, str]]]
    """What `kubectl get` shows: a type and a JSON path for each heading."""

    metadata: Metadata

    @property
    def name(self) -> str:
        return self.metadata.name


def condition_column(kind: str, field: str = "status") -> tuple[str, str]:
    return "string", f'.status.conditions[?(@.type=="{kind}")].{field}'
