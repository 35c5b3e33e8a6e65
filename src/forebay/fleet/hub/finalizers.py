"""Holding the deletion of a pool or a quota for as long as endpoints run under it."""

from forebay.fleet.hub.ledger import Ledger
from forebay.fleet.hub.snapshot import Snapshot
from forebay.fleet.kube import Kind, Kube
from forebay.fleet.resources.pool import GPUPool
from forebay.fleet.resources.quota import GPUTenantQuota

IN_USE = "forebay.dev/in-use"


def users_of(subject: GPUPool | GPUTenantQuota, snapshot: Snapshot, ledger: Ledger) -> list[str]:
    """Return the admitted endpoints that would stop without it."""
    if isinstance(subject, GPUPool):
        return [key for key, entry in ledger.entries.items() if entry.account.pool == subject.name]
    counts = snapshot.quota[subject.spec.tenant] is subject
    return [key for key, entry in ledger.entries.items() if counts and entry.tenant == subject.spec.tenant]


async def hold(kube: Kube, snapshot: Snapshot, ledger: Ledger) -> None:
    """Add the finalizers. Call it before the ledger is committed, so nothing runs under what can be deleted at once."""
    for subject in _subjects(snapshot):
        metadata = subject.metadata
        # Kubernetes adds no finalizer to an object that is being deleted.
        if (
            IN_USE not in metadata.finalizers
            and not metadata.deletion_timestamp
            and users_of(subject, snapshot, ledger)
        ):
            await _write(kube, subject, [*metadata.finalizers, IN_USE])


async def release(kube: Kube, snapshot: Snapshot, ledger: Ledger) -> None:
    for subject in _subjects(snapshot):
        if IN_USE in subject.metadata.finalizers and not users_of(subject, snapshot, ledger):
            await _write(kube, subject, [each for each in subject.metadata.finalizers if each != IN_USE])


def _subjects(snapshot: Snapshot) -> list[GPUPool | GPUTenantQuota]:
    return [*snapshot.pools, *snapshot.quotas]


async def _write(kube: Kube, subject: GPUPool | GPUTenantQuota, finalizers: list[str]) -> None:
    """Write the finalizers. If another writer has changed them meanwhile, this fails and the pass starts again."""
    metadata = {"finalizers": finalizers, "resourceVersion": subject.metadata.resource_version}
    await kube.merge(Kind.of(type(subject)), subject.name, "", {"metadata": metadata})
