"""Whether the settings suit the work, and whether every job has a worker that will take it."""

import shlex
from collections.abc import Iterator

from forebay.doctor.findings import Finding, ok, problem, warning
from forebay.queue.admin.status_models import Status
from forebay.settings import Settings

_SHORT_LEASE_SECONDS = 5
_KUBERNETES_GRACE_SECONDS = 30


def check_settings(settings: Settings) -> Iterator[Finding]:
    yield ok("settings", "The settings are valid")
    if settings.lease_seconds < _SHORT_LEASE_SECONDS:
        yield warning(
            "settings",
            f"lease_seconds is {settings.lease_seconds:g}, so a short stall counts as a worker's death",
            f"Raise it to {_SHORT_LEASE_SECONDS} or more.",
        )
    if settings.drain_seconds >= _KUBERNETES_GRACE_SECONDS:
        yield warning(
            "settings",
            f"drain_seconds is {settings.drain_seconds:g}, and Kubernetes kills a pod after 30 s by default",
            "Keep it 5 s under your supervisor's grace period, or running jobs wait for their leases to lapse.",
        )


def check_workers(status: Status) -> Iterator[Finding]:
    alive = [worker for worker in status.workers if worker.is_alive]
    if alive:
        yield ok("workers", f"{len(alive):,} running, with {sum(worker.concurrency for worker in alive):,} slots")
    else:
        yield problem("workers", "No worker is running", "Start `forebay worker`. Jobs wait until then.")
    for worker in status.workers:
        if not worker.is_alive:
            found = f"{worker.name} fell silent with {worker.jobs:,} in flight"
            yield warning("workers", found, "Its jobs return when any worker runs. Find out why it died.")

    for found in status.differing_settings_in_words():
        yield warning("workers", found, "Give every worker the same value, unless a change is being rolled out.")
    if alive and not any(worker.max_requests or worker.admission.find_limit for worker in alive):
        yield warning(
            "workers",
            "Nothing limits the stock, so a backlog can fill a server's own queue and hold up urgent jobs",
            "Turn admission.find_limit on, or set admission.max_requests to what one server runs at once.",
        )


def check_queues(status: Status) -> Iterator[Finding]:
    alive = [worker for worker in status.workers if worker.is_alive]
    served = {queue for worker in alive for queue in worker.queues}
    for queue in status.queues:
        jobs = queue.waiting + queue.inbox + queue.delayed
        if queue.is_paused:
            yield warning(
                "queues",
                f"{queue.name} is paused, with a backlog of {jobs:,}",
                f"Run `forebay resume {shlex.quote(queue.name)}`.",
            )
        if jobs and alive and queue.name not in served:
            found = f"{queue.name} has a backlog of {jobs:,}, and no worker serves it"
            yield problem(
                "queues", found, f"Start `forebay worker --queues {shlex.quote(queue.name)}`, or correct the route."
            )
    for found in status.missing_models_in_words():
        yield problem("queues", found, "Start or mend a server that offers it. If the name is wrong, cancel the jobs.")
    if status.memory and status.memory.is_holding_jobs:
        found = f"{status.memory.in_words}, which is near its maxmemory, so jobs below the critical lane wait"
        yield problem("queues", found, "Call forget() on the results that have been read, or raise maxmemory.")
    if status.dead_letters:
        yield warning("queues", f"Dead letters: {status.dead_letters:,}", "Look at them with `forebay dead`.")
