"""The pods of endpoints and caches, which pass Pod Security's `restricted`."""

from forebay.fleet.agent.names import POOL_PREFIX, key_name, own_name
from forebay.fleet.kube import Json
from forebay.fleet.orders import PORT, EndpointOrder
from forebay.fleet.resources.cluster import GPU
from forebay.fleet.resources.endpoint import ModelSource

MODELS = "/models"
TOLERATED = (GPU, "cloud.google.com/gke-spot", "kubernetes.azure.com/scalesetpriority")
"""The taints of GPU nodes and of spot nodes. A node with any other taint is left out of the inventory."""


def restricted_pod(container: Json, volumes: list[Json]) -> Json:
    confined = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    return {
        # Kubernetes would otherwise set variables that vLLM reads, such as VLLM_PORT.
        "enableServiceLinks": False,
        "automountServiceAccountToken": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 2000,
            "runAsGroup": 0,
            "fsGroup": 0,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [container | {"securityContext": confined}],
        "volumes": volumes,
    }


def server_pod(order: EndpointOrder, image: str, resource: str) -> Json:
    spec, gpus = order.spec, order.spec.resources.gpu_count
    location, flags, volume = _weights(spec.model, order.cache)
    env = [_from_secret("VLLM_API_KEY", key_name(order))]
    if order.cache:
        env += [{"name": "HF_HUB_CACHE", "value": MODELS}, {"name": "HF_HUB_OFFLINE", "value": "1"}]
    # The last of two flags wins, so the tenant's come after the defaults and before what the fleet relies on.
    fixed = [f"--served-model-name={spec.model.name}", f"--port={PORT}"]
    if spec.hostname and spec.ingress.auth:
        env.append(_from_secret("INGRESS_API_KEY", spec.ingress.auth.secret_ref))
        fixed += ["--api-key", "$(VLLM_API_KEY)", "$(INGRESS_API_KEY)"]
    defaults = [f"--tensor-parallel-size={gpus}", f"--max-num-seqs={spec.routing.max_concurrent_requests}", *flags]
    memory, probe = spec.resources.memory or f"{32 * gpus}Gi", {"httpGet": {"path": "/health", "port": "http"}}
    probe_fields: Json = probe | {"timeoutSeconds": 5}
    is_image = spec.model.source == "oci"
    container: Json = {
        "name": "vllm",
        "image": f"{image.rpartition(':')[0]}:{spec.engine.version}" if spec.engine.version else image,
        # Kubernetes expands $(NAME) in arguments, and $$ is how to say a plain $.
        "args": [location, *defaults, *(each.replace("$", "$$") for each in spec.engine.args), *fixed],
        "env": env,
        "ports": [{"name": "http", "containerPort": PORT}],
        # Half an hour to download and load the model.
        "startupProbe": probe_fields | {"periodSeconds": 10, "failureThreshold": 180},
        "livenessProbe": probe_fields,
        "readinessProbe": probe_fields,
        # Until the workers have heard that it is going, since a draining vLLM answers new requests with 500.
        "lifecycle": {"preStop": {"sleep": {"seconds": 35}}},
        "resources": {
            "requests": {"cpu": str(spec.resources.cpu or 4 * gpus), "memory": memory, resource: gpus},
            "limits": {"memory": memory, resource: gpus},
        },
        "volumeMounts": [{"name": "cache", "mountPath": "/cache"}, {"name": "shm", "mountPath": "/dev/shm"}],
    }
    volumes = [
        {"name": "cache", "emptyDir": {}},
        {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": f"{8 * gpus}Gi"}},
    ]
    if volume:
        container["volumeMounts"].append({"name": "models", "mountPath": MODELS, "readOnly": True})
        volumes.append({"name": "models"} | volume)
    pod: Json = {
        "nodeSelector": {POOL_PREFIX + spec.resources.gpu_pool: "true"},
        "tolerations": [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in TOLERATED],
        # The pause above, and then vLLM's 60 s for the requests in flight.
        "terminationGracePeriodSeconds": 105,
    }
    if spec.model.secret_ref and is_image:
        pod["imagePullSecrets"] = [{"name": spec.model.secret_ref}]
    elif spec.model.secret_ref:
        container["envFrom"] = [{"secretRef": {"name": spec.model.secret_ref}}]
    return restricted_pod(container, volumes) | pod


def _weights(model: ModelSource, cache: str | None) -> tuple[str, list[str], Json | None]:
    """Return where vLLM is to load the weights from, the flags for that, and the volume that has them."""
    if model.source == "huggingface":
        return model.name, [f"--revision={model.revision}"], _claim(own_name(cache)) if cache else None
    if model.source == "s3":
        return model.uri or f"s3://{model.name}", ["--load-format=runai_streamer"], None
    if model.source == "oci":
        return MODELS, [], {"image": {"reference": (model.uri or model.name).removeprefix("oci://")}}
    claim, _, path = (model.uri or f"pvc://models/{model.name}").removeprefix("pvc://").partition("/")
    return f"{MODELS}/{path}", [], _claim(claim)


def _claim(name: str) -> Json:
    return {"persistentVolumeClaim": {"claimName": name, "readOnly": True}}


def _from_secret(variable: str, secret: str) -> Json:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": "api-key"}}}
