"""All calls to a Kubernetes API server. Objects are plain JSON, and every failure is a KubeError."""

import asyncio
import json
import re
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import httpx
import kr8s.asyncio
import yaml
from pydantic import ValidationError

from forebay.errors import ConfigurationError, ForebayError
from forebay.fleet.resources.base import API_VERSION, Resource

NAMESPACE = "forebay-fleet"
"""The namespace of the operator on the hub, and of the agent in each cluster."""
_TIMEOUT_SECONDS = 15
_PAGE = 500
_NAME = "([a-z0-9][-.a-z0-9]*(/(status|scale|log))?)?"
_AT_ONCE = 16
_NOT_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")

Json = dict[str, Any]
R = TypeVar("R", bound=Resource)


class KubeError(ForebayError):
    """The API server refused a call."""

    exit_code = 2

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class KubeUnreachable(KubeError):
    exit_code = 3


class Kind(NamedTuple):
    api_version: str
    name: str
    plural: str

    @classmethod
    def of(cls, resource: type[Resource]) -> "Kind":
        return cls(API_VERSION, resource.__name__, resource.plural)

    @classmethod
    def named(cls, api_version: str, name: str) -> "Kind":
        plural = name.lower() + ("es" if name.endswith("s") else "s")
        return cls(api_version, name, plural.replace("policys", "policies"))

    def new(self, name: str, namespace: str = "", *, metadata: Json | None = None, **fields: Any) -> Json:
        where = {"namespace": namespace} if namespace else {}
        head = {"apiVersion": self.api_version, "kind": self.name}
        return head | {"metadata": {"name": name, **where, **(metadata or {})}} | fields


SECRET = Kind.named("v1", "Secret")
CONFIG_MAP = Kind.named("v1", "ConfigMap")


class Kube:
    def __init__(self, api: kr8s.asyncio.Api, manager: str) -> None:
        self.api = api
        self._manager = manager
        self._turns = asyncio.Semaphore(_AT_ONCE)

    @property
    def namespace(self) -> str:
        return str(self.api.auth.namespace)

    async def get(self, kind: Kind, name: str, namespace: str = "") -> Json | None:
        try:
            return await self._json("GET", kind, name, namespace)
        except KubeError as error:
            if error.status == httpx.codes.NOT_FOUND:
                return None
            raise

    async def items(self, kind: Kind, namespace: str = "", **selectors: str) -> list[Json]:
        items, more = [], ""
        while True:
            page = await self._json("GET", kind, "", namespace, **selectors, limit=_PAGE, **{"continue": more})
            items += page["items"]
            if not (more := page["metadata"].get("continue")):
                return items

    async def apply(self, body: Json, *, part: str = "", **options: str) -> Json:
        """Make the object have these fields, whoever has changed them, and drop those that were set before."""
        kind, name, namespace = _place_of(body)
        return await self._json(
            "PATCH", kind, name + part, namespace, body, "apply-patch+yaml", force="true", **options
        )

    async def merge(self, kind: Kind, name: str, namespace: str, changes: Json) -> Json:
        return await self._json("PATCH", kind, name, namespace, changes, "merge-patch+json")

    async def create(self, body: Json, **options: str) -> Json:
        kind, _, namespace = _place_of(body)
        return await self._json("POST", kind, "", namespace, body, "json", **options)

    async def swap(self, old: Json | None, new: Json) -> Json:
        """Write an object. It fails with 409 unless `old` is what the server still has, or it has none."""
        if old is None:
            return await self.create(new)
        version = {"resourceVersion": old["metadata"]["resourceVersion"]}
        return await self._json("PUT", *_place_of(new), new | {"metadata": new["metadata"] | version})

    async def delete(self, kind: Kind, name: str, namespace: str = "") -> None:
        try:
            await self.call("DELETE", kind, name, namespace, propagationPolicy="Background")
        except KubeError as error:
            if error.status != httpx.codes.NOT_FOUND:
                raise

    async def call(
        self, method: str, kind: Kind, name: str, namespace: str, body: Any = None, form: str = "json", /, **params: Any
    ) -> httpx.Response:
        if not re.fullmatch(_NAME, name) or not re.fullmatch("[-a-z0-9]*", namespace):
            raise KubeError(f"{f'{namespace}/{name}'.strip('/')!r} is no name in Kubernetes")
        request: Json = {
            "method": method,
            "version": kind.api_version,
            "namespace": namespace or None,
            "url": f"{kind.plural}/{name}".rstrip("/"),
            "params": params | ({"fieldManager": self._manager} if body else {}),
            "headers": {"content-type": f"application/{form}"},
            "content": _encoded(body) if body else None,
        }
        async with self._turns, _translated(self.api.auth.server):
            # kr8s would take a 403 for lapsed credentials too, and cut the other calls short to renew them.
            async with self.api.call_api(**request, raise_for_status=False) as reply:
                pass
            if reply.status_code == httpx.codes.UNAUTHORIZED:
                async with self.api.call_api(**request) as reply:
                    pass
        if reply.is_error:
            raise _refusal(reply, kind)
        return reply

    async def _json(self, *arguments: Any, **params: Any) -> Json:
        body: Json = (await self.call(*arguments, **params)).json()
        return body


async def connect(manager: str, kubeconfig: Path | None = None, context: str | None = None) -> Kube:
    """Read the credentials, and call nothing yet. With no file they are kubectl's, or else the pod's."""
    if kubeconfig and not kubeconfig.is_file():
        raise ConfigurationError(f"Cannot read {kubeconfig}: there is no such file")
    # A file that names no server must not lead to the pod's own cluster.
    source = {"kubeconfig": str(kubeconfig), "serviceaccount": ""} if kubeconfig else {}
    try:
        # kr8s's factory needs the server to be up, and with no arguments gives the client of any other cluster.
        api = kr8s.asyncio.Api(bypass_factory=True, context=context, **source)
        await api.reauthenticate()
        await api.auth.ssl_context()  # type: ignore[no-untyped-call]
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError, OSError, yaml.YAMLError) as error:
        reason = "it is not valid YAML" if isinstance(error, yaml.YAMLError) else str(error)
        raise ConfigurationError(f"Cannot use {kubeconfig or 'KUBECONFIG or ~/.kube/config'}: {reason}") from None
    api.timeout = _TIMEOUT_SECONDS
    return Kube(api, manager)


async def read_all(kube: Kube, resource: type[R], namespace: str = "") -> list[R]:
    """Return all resources of a kind, the oldest first."""
    found = []
    for item in await kube.items(Kind.of(resource), namespace):
        try:
            found.append(resource.model_validate(item))
        except ValidationError as error:
            name, field = item["metadata"]["name"], ".".join(map(str, error.errors()[0]["loc"]))
            raise KubeError(
                f"Cannot read {field} of the {resource.__name__} {name}. Its CRD may be of another release."
            ) from None
    return sorted(found, key=lambda each: each.metadata.creation_timestamp)


def spelt_out(value: Any) -> Any:
    """Escape the odd characters in a pod's words. One in any object's status fails `kubectl get -o yaml` for all."""
    if isinstance(value, dict):
        return {key: spelt_out(each) for key, each in value.items()}
    if isinstance(value, list):
        return [spelt_out(each) for each in value]
    return _NOT_YAML.sub(lambda match: ascii(match[0])[1:-1], value) if isinstance(value, str) else value


def _encoded(body: Json) -> str:
    """Encode an object for an apply. That is read as YAML, which takes no surrogate pairs or control characters."""
    text = json.dumps(body, ensure_ascii=False)
    return _NOT_YAML.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _place_of(body: Json) -> tuple[Kind, str, str]:
    metadata = body["metadata"]
    return Kind.named(body["apiVersion"], body["kind"]), metadata.get("name", ""), metadata.get("namespace", "")


@asynccontextmanager
async def _translated(server: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            yield
    except kr8s.ServerError as error:
        raise KubeError(f"The API server at {server} refused us: {error}") from None
    except (httpx.HTTPError, ssl.SSLError, kr8s.APITimeoutError, TimeoutError) as error:
        reason = str(error) or type(error).__name__
        raise KubeUnreachable(f"Cannot reach the API server at {server}: {reason}") from None


def _refusal(reply: httpx.Response, kind: Kind) -> KubeError:
    try:
        message = reply.json()["message"]
    except (ValueError, LookupError, TypeError):
        message = f"The API server answered {reply.status_code} for {kind.plural}"
    if reply.status_code == httpx.codes.NOT_FOUND and "not found" not in message:
        message = f"The cluster has no {kind.plural} in {kind.api_version}. Install their CRD."
    return (KubeUnreachable if reply.is_server_error else KubeError)(message, reply.status_code)
