"""The kinds, names and labels of what an agent makes."""

import hashlib

from forebay.fleet.kube import Json, Kind
from forebay.fleet.orders import EndpointOrder

PREFIX = "forebay-"
"""Every name starts with this. The cluster's admission policy lets the agent write nothing else."""
MANAGED = {"app.kubernetes.io/managed-by": "forebay-agent"}
TENANT = "forebay.dev/tenant"
ENDPOINT = "forebay.dev/endpoint"
POOL_PREFIX = "pool.forebay.dev/"
"""Followed by a pool's name, this labels the nodes that may take that pool's replicas."""
QUEUE = "kueue.x-k8s.io/queue-name"
SHAPE = "forebay.dev/shape"
"""This marks a Deployment. When its value changes, all the pods are replaced at once."""

NAMESPACES = Kind.named("v1", "Namespace")
NODE = Kind.named("v1", "Node")
POD = Kind.named("v1", "Pod")
SERVICE = Kind.named("v1", "Service")
CLAIM = Kind.named("v1", "PersistentVolumeClaim")
DEPLOYMENT = Kind.named("apps/v1", "Deployment")
JOB = Kind.named("batch/v1", "Job")
NETWORK_POLICY = Kind.named("networking.k8s.io/v1", "NetworkPolicy")
SCALED_OBJECT = Kind.named("keda.sh/v1alpha1", "ScaledObject")
ROUTE = Kind.named("gateway.networking.k8s.io/v1", "HTTPRoute")
FLAVOR, COHORT, CLUSTER_QUEUE, LOCAL_QUEUE, PRIORITY_CLASS = (
    Kind.named("kueue.x-k8s.io/v1beta2", name)
    for name in ("ResourceFlavor", "Cohort", "ClusterQueue", "LocalQueue", "WorkloadPriorityClass")
)
KEPT_KINDS = (
    *(FLAVOR, COHORT, PRIORITY_CLASS, CLUSTER_QUEUE, LOCAL_QUEUE),
    *(CLAIM, JOB, DEPLOYMENT, SERVICE, SCALED_OBJECT, ROUTE, NETWORK_POLICY),
)
"""Any object of these kinds that has the label, and that the orders do not call for, is deleted."""


def key_name(order: EndpointOrder) -> str:
    """Return the name of a key's Secret. A new key gets a new name, so no pod can start with the old one."""
    return own_name(order.name, hashlib.sha256(order.api_key.encode()).hexdigest()[:8])


def own_name(*parts: str) -> str:
    """Join the parts into a name. No part can hold a dot, so two names never collide."""
    return PREFIX + ".".join(parts)


def made(kind: Kind, name: str, namespace: str = "", labels: Json | None = None, **fields: object) -> Json:
    return kind.new(name, namespace, metadata={"labels": MANAGED | (labels or {})}, **fields)


def selector(labels: Json) -> str:
    return ",".join(f"{name}={value}" for name, value in labels.items())
