"""Builds the Kubernetes objects that an endpoint becomes."""

import base64

from forebay.fleet.agent.names import (
    DEPLOYMENT,
    ENDPOINT,
    NETWORK_POLICY,
    QUEUE,
    ROUTE,
    SCALED_OBJECT,
    SERVICE,
    SHAPE,
    key_name,
    made,
    own_name,
)
from forebay.fleet.agent.pods import server_pod
from forebay.fleet.kube import NAMESPACE, SECRET, Json
from forebay.fleet.orders import PORT, EndpointOrder, Work
from forebay.fleet.resources.base import seconds

AGENT_URL = f"http://agent.{NAMESPACE}.svc:9100"
DEMAND = "demand"
"""The figure that every endpoint scales by: its requests that wait or run."""
_PRIVATE = ("10.0.0.0/8", "100.64.0.0/10", "168.63.129.16/32", "169.254.0.0/16", "172.16.0.0/12", "192.168.0.0/16")
_NAMESPACE_NAME = "kubernetes.io/metadata.name"


def endpoint_objects(order: EndpointOrder, work: Work, image: str) -> list[Json]:
    """Return an endpoint's objects. The Deployment comes last, so that no pod runs before its network policies."""
    name, namespace, own = own_name(order.name), order.namespace, {ENDPOINT: order.name}
    pods = {"matchLabels": own}
    objects = [
        made(NETWORK_POLICY, own_name(order.name, "in"), namespace, own, spec={"podSelector": pods} | _way_in(work)),
        made(NETWORK_POLICY, own_name(order.name, "out"), namespace, own, spec={"podSelector": pods} | _way_out()),
        made(SERVICE, name, namespace, own, spec={"selector": own, "ports": [{"name": "http", "port": PORT}]}),
        made(ROUTE, name, namespace, own, spec=_route(order, "workers", f"/{order.key}/server")),
    ]
    if order.spec.hostname:
        public = _route(order, "https" if order.spec.ingress.tls else "http", "") | {"hostnames": [order.spec.hostname]}
        objects.append(made(ROUTE, own_name(order.name, "public"), namespace, own, spec=public))
    return [*objects, made(SCALED_OBJECT, name, namespace, own, spec=_scaling(order)), _deployment(order, work, image)]


def key_secret(order: EndpointOrder, deployment: Json) -> Json:
    """Return the Secret with the server's key. Its Deployment owns it, so the agent needs no right to delete it."""
    owner = {key: deployment["metadata"][key] for key in ("name", "uid")}
    data = {"api-key": base64.b64encode(order.api_key.encode()).decode()}
    secret = made(SECRET, key_name(order), order.namespace, data=data)
    secret["metadata"]["ownerReferences"] = [owner | {"apiVersion": DEPLOYMENT.api_version, "kind": DEPLOYMENT.name}]
    return secret


def _deployment(order: EndpointOrder, work: Work, image: str) -> Json:
    wanted = order.spec.resources
    pool = next(pool for pool in work.pools if pool.name == wanted.gpu_pool)
    queue = own_name(wanted.gpu_pool, wanted.tier)
    labels = {ENDPOINT: order.name, QUEUE: queue, "kueue.x-k8s.io/priority-class": queue}
    # No replicas, which are KEDA's to set.
    spec = {
        # A surge would need GPUs that the plan has not granted.
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}},
        "progressDeadlineSeconds": 2400,
        "revisionHistoryLimit": 2,
        "selector": {"matchLabels": {ENDPOINT: order.name}},
        "template": {"metadata": {"labels": labels}, "spec": server_pod(order, image, pool.spec.hardware.resource)},
    }
    deployment = made(DEPLOYMENT, own_name(order.name), order.namespace, labels, spec=spec)
    # Kueue lets no running Deployment change its queue. Pods of two sizes would hold GPUs that the plan does not
    # know of, and those of two models or keys could not share a route.
    shape = f"{queue} {wanted.gpu_count} {order.spec.model.name} {key_name(order)}"
    deployment["metadata"]["annotations"] = {SHAPE: shape}
    return deployment


def _scaling(order: EndpointOrder) -> Json:
    scaling = order.spec.scaling
    targets = {DEMAND: float(order.spec.routing.max_concurrent_requests)}
    targets |= {metric.type: metric.number for metric in scaling.metrics}
    triggers = [
        {
            "name": figure.lower(),
            "type": "metrics-api",
            # A sum is divided among the replicas. A mean is not.
            "metricType": "AverageValue" if figure in (DEMAND, "requestQueueDepth") else "Value",
            "metadata": {
                "url": f"{AGENT_URL}/scaling/{order.key}",
                "valueLocation": figure,
                "targetValue": f"{target:g}",
            },
        }
        for figure, target in targets.items()
    ]
    delay = round(seconds(scaling.scale_down_delay))
    behavior = {"scaleDown": {"stabilizationWindowSeconds": min(delay, 3600)}}
    return {
        "scaleTargetRef": {"name": own_name(order.name)},
        "minReplicaCount": order.floor,
        "maxReplicaCount": order.ceiling,
        "pollingInterval": 10,
        "cooldownPeriod": delay,
        "advanced": {"horizontalPodAutoscalerConfig": {"behavior": behavior}},
        "triggers": triggers,
    } | ({"idleReplicaCount": 0} if scaling.scale_to_zero and order.floor else {})


def _route(order: EndpointOrder, listener: str, prefix: str) -> Json:
    """Return the endpoint's route. It exposes only /v1, since vLLM's key guards nothing else."""
    rule: Json = {
        "matches": [{"path": {"type": "PathPrefix", "value": f"{prefix}/v1"}}],
        "backendRefs": [{"name": own_name(order.name), "port": PORT}],
        "timeouts": {"request": order.spec.routing.timeout},
    }
    if prefix:
        rewrite = {"path": {"type": "ReplacePrefixMatch", "replacePrefixMatch": "/v1"}}
        rule["filters"] = [{"type": "URLRewrite", "urlRewrite": rewrite}]
    return {"parentRefs": [{"name": "forebay", "namespace": NAMESPACE, "sectionName": listener}], "rules": [rule]}


def _way_in(work: Work) -> Json:
    shared = {"key": _NAMESPACE_NAME, "operator": "In", "values": [NAMESPACE, "monitoring"]}
    sources = [
        {"podSelector": {}},
        {"namespaceSelector": {"matchExpressions": [shared]}},
        {"namespaceSelector": {"matchLabels": {"forebay.dev/caller": "true"}}},
        *({"ipBlock": {"cidr": cidr}} for cidr in work.worker_cidrs),
    ]
    return {"policyTypes": ["Ingress"], "ingress": [{"from": sources, "ports": [{"port": PORT}]}]}


def _way_out() -> Json:
    """Return the egress rules: DNS, and public addresses over TLS. vLLM fetches any media that a request names."""
    names = {"ports": [{"port": 53, "protocol": "UDP"}, {"port": 53, "protocol": "TCP"}]}
    public = [{"ipBlock": {"cidr": "0.0.0.0/0", "except": list(_PRIVATE)}}, {"ipBlock": {"cidr": "2000::/3"}}]
    downloads = {"ports": [{"port": 443, "protocol": "TCP"}], "to": public}
    near = [{"podSelector": {}}, {"namespaceSelector": {"matchLabels": {_NAMESPACE_NAME: "monitoring"}}}]
    return {"policyTypes": ["Egress"], "egress": [names, downloads, {"to": near}]}
