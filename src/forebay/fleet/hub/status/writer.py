"""Writing statuses, and the events that tell a tenant of moves, refusals and its budget."""

import asyncio
import hashlib
import logging
from collections.abc import Iterator
from datetime import datetime

import httpx

from forebay.fleet.hub.status.conditions import Subject
from forebay.fleet.hub.status.resources import Status, Statuses
from forebay.fleet.kube import Json, Kind, Kube, KubeError
from forebay.fleet.resources.cluster import GPUCluster
from forebay.fleet.resources.endpoint import EndpointStatus, InferenceEndpoint
from forebay.fleet.resources.quota import GPUTenantQuota

logger = logging.getLogger(__name__)

_EVENT = Kind.named("v1", "Event")
_WARNED_OF = ("Admitted", "WithinBudget")


async def write_statuses(kube: Kube, statuses: Statuses) -> None:
    await asyncio.gather(*(_write(kube, subject, status, statuses.now) for subject, status in statuses.all()))


async def _write(kube: Kube, subject: Subject, status: Status, now: datetime) -> None:
    before = subject.status
    if isinstance(subject, GPUCluster) and subject.status:
        before = subject.status.model_copy(update={"report": None})
    if status == before:
        return
    body = Kind.of(type(subject)).new(subject.name, subject.metadata.namespace, status=status.wire())
    try:
        # The events go first, since the status is what says that they have been sent.
        for event in _events(subject, status, now):
            await _create(kube, event)
        await kube.apply(body, part="/status")
    except KubeError as error:
        if error.status != httpx.codes.NOT_FOUND:
            logger.warning("Cannot write the status of %s: %s", subject.name, error)


async def _create(kube: Kube, event: Json) -> None:
    try:
        await kube.create(event)
    except KubeError as error:
        # It was sent before a crash, or its namespace is not on the hub or is being deleted.
        if error.status not in (httpx.codes.CONFLICT, httpx.codes.NOT_FOUND, httpx.codes.FORBIDDEN):
            raise


def _events(subject: Subject, status: Status, now: datetime) -> Iterator[Json]:
    namespaces = subject.spec.namespaces if isinstance(subject, GPUTenantQuota) else [subject.metadata.namespace]
    told = {(each.reason, each.message) for each in (subject.status and subject.status.conditions) or ()}
    for each in status.conditions or ():
        if each.type in _WARNED_OF and each.status == "False" and (each.reason, each.message) not in told:
            yield from (_event(subject, namespace, each.reason, each.message, now) for namespace in namespaces)
    if isinstance(subject, InferenceEndpoint) and isinstance(status, EndpointStatus):
        for move in status.moves:
            if not subject.status or move not in subject.status.moves:
                yield _event(subject, namespaces[0], move.reason, move.message, move.time)


def _event(subject: Subject, namespace: str, reason: str, message: str, time: datetime) -> Json:
    kind, stamp = Kind.of(type(subject)), f"{time:%Y-%m-%dT%H:%M:%SZ}"
    about = {"apiVersion": kind.api_version, "kind": kind.name, "name": subject.name, "uid": subject.metadata.uid}
    digest = hashlib.sha256(f"{time} {message}".encode()).hexdigest()[:16]
    return _EVENT.new(
        f"{subject.name}.{digest}",
        namespace,
        involvedObject=about | {"namespace": namespace},
        reason=reason,
        message=message,
        type="Normal" if reason == "Placed" else "Warning",
        source={"component": "forebay-operator"},
        firstTimestamp=stamp,
        lastTimestamp=stamp,
    )
