"""Holding the deletion of a pool or a quota for as long as endpoints run under it."""

from forebay.fleet.hub.ledger import Ledger
from forebay.fleet.hub.world import World
from forebay.fleet.kube import Kind, Kube
from forebay.fleet.resources.pool import GPUPool
from forebay.fleet.resources.quota import GPUTenantQuota

IN_USE = "forebay.dev/in-use"


def users_of(subject: GPUPool | GPUTenantQuota, world: World, ledger: Ledger) -> list[str]:
    """Return the admitted endpoints that would stop without it."""
    if isinstance(subject, GPUPool):
        return [key for key, entry in ledger.entries.items() if entry.account.pool == subject.name]
    counts = world.quota[subject.spec.tenant] is subject
    return [key for key, entry in ledger.entries.items() if counts and entry.tenant == subject.spec.tenant]


async def hold(kube: Kube, world: World, ledger: Ledger) -> None:
    """Call this before the ledger is committed, so that nothing runs under what can still be deleted at once."""
    for subject in _subjects(world):
        metadata = subject.metadata
        # Kubernetes adds no finalizer to an object that is being deleted.
        if IN_USE not in metadata.finalizers and not metadata.deletion_timestamp and users_of(subject, world, ledger):
            await _write(kube, subject, [*metadata.finalizers, IN_USE])


async def release(kube: Kube, world: World, ledger: Ledger) -> None:
    for subject in _subjects(world):
        if IN_USE in subject.metadata.finalizers and not users_of(subject, world, ledger):
            await _write(kube, subject, [each for each in subject.metadata.finalizers if each != IN_USE])


def _subjects(world: World) -> list[GPUPool | GPUTenantQuota]:
    return [*world.pools, *world.quotas]


async def _write(kube: Kube, subject: GPUPool | GPUTenantQuota, finalizers: list[str]) -> None:
    """The version makes it fail, and the pass start again, if another writer has changed the list meanwhile."""
    metadata = {"finalizers": finalizers, "resourceVersion": subject.metadata.resource_version}
    await kube.merge(Kind.of(type(subject)), subject.name, "", {"metadata": metadata})
