"""Keeping the cluster's objects as the orders say: making them, mending drift, and deleting the rest."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from http import HTTPStatus

from forebay.fleet.agent import names
from forebay.fleet.agent.caches import cache_objects
from forebay.fleet.agent.endpoints import endpoint_objects, key_secret
from forebay.fleet.agent.kueue import queue_objects
from forebay.fleet.kube import Json, Kind, Kube, KubeError
from forebay.fleet.orders import EndpointOrder, TenantOrder, Work

CLUSTER = ""
"""The owner of a problem that belongs to no endpoint."""
_SECRET_SECONDS = 60
"""The agent cannot list Secrets, so it writes them again this often."""

_Place = tuple[Kind, str, str]


class Applier:
    def __init__(self, kube: Kube, image: str) -> None:
        self._kube = kube
        self._image = image
        self._applied: dict[_Place, tuple[Json, str]] = {}
        self._secrets: dict[str, tuple[Json, float]] = {}
        self._wanted: set[_Place] = set()
        self._found: dict[_Place, Json] = {}
        self.problems: dict[str, str] = {}
        """The first problem of each endpoint in the last round. One object's problem holds up no other."""

    def found(self, kind: Kind) -> list[Json]:
        return [item for place, item in self._found.items() if place[0] == kind]

    async def keep(self, work: Work) -> None:
        self.problems, self._wanted, self._found = {}, set(), {}
        await asyncio.gather(*map(self._look_for, names.KEPT_KINDS))
        await self._make_namespaces(work.tenants)
        shared = [*queue_objects(work), *(each for cache in work.caches for each in cache_objects(cache, self._image))]
        await asyncio.gather(*(self._apply(CLUSTER, body) for body in shared))
        await asyncio.gather(*(self._keep_endpoint(order, work) for order in work.endpoints))
        for kind, name, namespace in self._found.keys() - self._wanted:
            async with self._noting(CLUSTER):
                await self._kube.delete(kind, name, namespace)
        self._applied = {place: each for place, each in self._applied.items() if place in self._wanted}
        self._secrets = {order.key: self._secrets[order.key] for order in work.endpoints if order.key in self._secrets}

    async def _look_for(self, kind: Kind) -> None:
        """List one kind of object. A missing CRD holds up only that kind, but any other failure ends the round."""
        try:
            items = await self._kube.items(kind, labelSelector=names.selector(names.MANAGED))
        except KubeError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            self.problems.setdefault(CLUSTER, str(error))
        else:
            self._found |= {
                _place(kind, item): item for item in items if item["metadata"]["name"].startswith(names.PREFIX)
            }

    async def _make_namespaces(self, tenants: Iterable[TenantOrder]) -> None:
        """Create the tenants' namespaces. They are never deleted, since they hold the tenants' own Secrets and
        volumes."""
        found = {
            each["metadata"]["name"]: each["metadata"]["labels"] for each in await self._kube.items(names.NAMESPACES)
        }
        for tenant, name in ((each.name, name) for each in tenants for name in each.namespaces):
            async with self._noting(CLUSTER):
                if name not in found:
                    labels = {names.TENANT: tenant, "pod-security.kubernetes.io/enforce": "restricted"}
                    await self._kube.create(names.NAMESPACES.new(name, metadata={"labels": labels}))
                elif found[name].get(names.TENANT) != tenant:
                    raise KubeError(f"The namespace {name} needs the label {names.TENANT}={tenant}")

    async def _keep_endpoint(self, order: EndpointOrder, work: Work) -> None:
        *others, wanted = endpoint_objects(order, work, self._image)
        place = _place(names.DEPLOYMENT, wanted)
        self._wanted.add(place)
        applied = [(body["kind"], await self._apply(order.key, body)) for body in others]
        if (names.NETWORK_POLICY.name, None) in applied:
            return
        async with self._noting(order.key):
            found = self._found.get(place, wanted)["metadata"].get("annotations", {}).get(names.SHAPE)
            if found not in (None, wanted["metadata"]["annotations"][names.SHAPE]):
                await self._kube.delete(*place)
                del self._found[place]
            if deployment := await self._apply(order.key, wanted):
                await self._keep_secret(order, deployment)
                await self._keep_size(order, deployment)

    async def _keep_secret(self, order: EndpointOrder, deployment: Json) -> None:
        secret = key_secret(order, deployment)
        written, due = self._secrets.get(order.key, (None, 0))
        if secret != written or time.monotonic() >= due:
            await self._kube.apply(secret)
            self._secrets[order.key] = secret, time.monotonic() + _SECRET_SECONDS

    async def _keep_size(self, order: EndpointOrder, deployment: Json) -> None:
        # First the pods that must go: a smaller Deployment then drops their replacements, and not their neighbours.
        for pod in order.evict:
            await self._kube.delete(names.POD, pod, order.namespace)
        replicas = deployment["spec"]["replicas"]
        is_asleep = replicas == 0 and order.spec.scaling.scale_to_zero
        if not is_asleep and (bounded := min(max(replicas, order.floor), order.ceiling)) != replicas:
            scale = f"{deployment['metadata']['name']}/scale"
            await self._kube.merge(names.DEPLOYMENT, scale, order.namespace, {"spec": {"replicas": bounded}})

    async def _apply(self, whose: str, body: Json) -> Json | None:
        """Apply an object unless it is unchanged since the last time. Return it, or None after a problem."""
        place = _place(Kind.named(body["apiVersion"], body["kind"]), body)
        self._wanted.add(place)
        found = self._found.get(place)
        is_job = place[0] == names.JOB
        if found and (is_job or self._applied.get(place) == (body, found["metadata"]["resourceVersion"])):
            return found
        async with self._noting(whose):
            self._found[place] = await self._kube.apply(body)
            self._applied[place] = body, self._found[place]["metadata"]["resourceVersion"]
            return self._found[place]
        return None

    @asynccontextmanager
    async def _noting(self, whose: str) -> AsyncIterator[None]:
        try:
            yield
        except KubeError as error:
            self.problems.setdefault(whose, str(error)[:500])


def _place(kind: Kind, item: Json) -> _Place:
    return kind, item["metadata"]["name"], item["metadata"].get("namespace", "")
