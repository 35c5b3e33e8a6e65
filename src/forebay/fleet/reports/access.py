"""What lets one agent into the hub. It is printed for an administrator, so the operator needs no say over RBAC."""

import base64
import re
from pathlib import Path

import yaml

from forebay.errors import ConfigurationError
from forebay.fleet.kube import NAMESPACE, SECRET, Json, Kind, Kube
from forebay.fleet.orders import secret_name
from forebay.fleet.resources.base import GROUP, NAME_PATTERN

_RBAC = "rbac.authorization.k8s.io"


def _account(cluster: str) -> str:
    if not re.fullmatch(NAME_PATTERN, cluster):
        raise ConfigurationError(
            "A cluster's name has up to 40 small letters, digits and hyphens, and starts with a letter"
        )
    return f"agent-{cluster}"


def manifests(cluster: str) -> list[Json]:
    """Return the objects that let an agent read its own orders and write its own cluster's status, and nothing else."""
    account = _account(cluster)
    read = {"apiGroups": [""], "resources": ["secrets"], "resourceNames": [secret_name(cluster)], "verbs": ["get"]}
    write = {"apiGroups": [GROUP], "resources": ["gpuclusters/status"], "resourceNames": [cluster], "verbs": ["patch"]}
    whose = {"annotations": {"kubernetes.io/service-account.name": account}}
    objects = [
        Kind.named("v1", "ServiceAccount").new(account, NAMESPACE),
        SECRET.new(account, NAMESPACE, metadata=whose, type="kubernetes.io/service-account-token"),
    ]
    for kind, namespace, rule in (("Role", NAMESPACE, read), ("ClusterRole", "", write)):
        name, subject = f"forebay-{account}", {"kind": "ServiceAccount", "name": account, "namespace": NAMESPACE}
        role = {"apiGroup": _RBAC, "kind": kind, "name": name}
        objects.append(Kind.named(f"{_RBAC}/v1", kind).new(name, namespace, rules=[rule]))
        objects.append(
            Kind.named(f"{_RBAC}/v1", f"{kind}Binding").new(name, namespace, roleRef=role, subjects=[subject])
        )
    return objects


async def kubeconfig(kube: Kube, cluster: str, server: str | None) -> Json:
    secret = await kube.get(SECRET, _account(cluster), NAMESPACE)
    if not secret or "token" not in secret.get("data", {}):
        raise ConfigurationError(f"The hub has no token for {cluster} yet. Apply what `forebay fleet access` prints.")
    hub = {"server": server or kube.api.auth.server}
    # What this command itself trusts, which behind a proxy is not the cluster's own authority.
    if authority := kube.api.auth.server_ca_file:
        hub["certificate-authority-data"] = base64.b64encode(Path(authority).read_bytes()).decode()
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "hub",
        "clusters": [{"name": "hub", "cluster": hub}],
        "users": [{"name": "agent", "user": {"token": base64.b64decode(secret["data"]["token"]).decode()}}],
        "contexts": [{"name": "hub", "context": {"cluster": "hub", "user": "agent"}}],
    }


def as_yaml(*objects: Json) -> str:
    return yaml.safe_dump_all(objects, sort_keys=False).rstrip()
