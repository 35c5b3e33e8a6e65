"""Builds a volume claim and a download Job for each cached model, and reads the cache's state from those Jobs."""

import hashlib
from collections.abc import Iterable, Iterator

from forebay.fleet.agent.names import CLAIM, JOB, made, own_name
from forebay.fleet.agent.pods import MODELS, restricted_pod
from forebay.fleet.kube import Json
from forebay.fleet.orders import CacheOrder
from forebay.fleet.resources.cache import WantedModel
from forebay.fleet.resources.cluster import CachedModel, CacheState


def cache_objects(cache: CacheOrder, image: str) -> Iterator[Json]:
    claim: Json = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": cache.storage.size}}}
    if cache.storage.storage_class:
        claim["storageClassName"] = cache.storage.storage_class
    yield made(CLAIM, own_name(cache.name), cache.namespace, spec=claim)
    for model in cache.models:
        container: Json = {
            "name": "download",
            "image": image,
            "command": ["hf", "download", model.name, "--revision", model.revision],
            "env": [{"name": "HF_HUB_CACHE", "value": MODELS}],
            "resources": {"requests": {"cpu": "1", "memory": "2Gi"}},
            "volumeMounts": [{"name": "models", "mountPath": MODELS}],
        }
        if model.secret_ref:
            container["envFrom"] = [{"secretRef": {"name": model.secret_ref}}]
        volume = {"name": "models", "persistentVolumeClaim": {"claimName": own_name(cache.name)}}
        pod = restricted_pod(container, [volume]) | {"restartPolicy": "Never"}
        yield made(JOB, _job_name(cache, model), cache.namespace, spec={"backoffLimit": 6, "template": {"spec": pod}})


def cached_models(caches: Iterable[CacheOrder], jobs: Iterable[Json]) -> list[CachedModel]:
    states = {(job["metadata"]["namespace"], job["metadata"]["name"]): _state(job.get("status", {})) for job in jobs}
    return [
        CachedModel(
            cache=cache.name,
            namespace=cache.namespace,
            name=model.name,
            revision=model.revision,
            state=states.get((cache.namespace, _job_name(cache, model)), "Pending"),
        )
        for cache in caches
        for model in cache.models
    ]


def _job_name(cache: CacheOrder, model: WantedModel) -> str:
    """Return a name that changes with the Job's content, since Kubernetes does not let a Job be changed."""
    digest = hashlib.sha256(f"{model.name} {model.revision} {model.secret_ref}".encode()).hexdigest()
    return f"{own_name(cache.name)}-{digest[:8]}"


def _state(status: Json) -> CacheState:
    holding = {each["type"] for each in status.get("conditions", ()) if each["status"] == "True"}
    if status.get("succeeded"):
        return "Ready"
    return "Failed" if "Failed" in holding else "Downloading" if status.get("ready") else "Pending"
