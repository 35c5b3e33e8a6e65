"""A job that the queue ended without running it still has to fail its chain and chord, and call its errbacks."""

import json
from typing import Any

from celery.app.task import Context

from forebay.errors import Evicted, InvalidJob, KilledWorker, QueueError, QueueFull
from forebay.queue.outcomes import KILLED_WORKER
from forebay.runtime.held import RunningJob, on_behalf_of
from forebay.runtime.messages import DEPTH_HEADER, read_body


def request_of(job: RunningJob) -> Any:
    """What the job would have seen as `self.request`."""
    message = json.loads(job.lease.message)
    args, kwargs, canvas = read_body(message)
    delivery = {"routing_key": job.lease.queue}
    return Context(message["headers"] | canvas, id=job.lease.id, args=args, kwargs=kwargs, delivery_info=delivery)


def propagate_to_canvas(backend: Any, job: RunningJob) -> None:
    job_id = job.lease.id
    request = request_of(job)
    depth = request.get(DEPTH_HEADER)
    job.depth = depth if isinstance(depth, int) else 0
    with on_behalf_of(job):
        if job.lease.need.end_reason in ("revoked", "expired"):
            backend.mark_as_revoked(job_id, job.lease.need.end_reason, request=request)
        else:
            backend.mark_as_failure(job_id, _error_of(job_id, job.lease.need.end_reason), request=request)
    # The job's own outcome and dead letter are there already, unless someone has since forgotten them.
    job.commit.results.pop(job_id, None)
    job.commit.cause = None


def _error_of(job_id: str, end_reason: str | None) -> QueueError:
    errors: dict[str | None, QueueError] = {
        "killed": KilledWorker(KILLED_WORKER),
        "evicted": Evicted(f"Job {job_id} was sheddable, and made room in a full queue"),
        "unadmitted": QueueFull(f"The queue had no room for job {job_id}"),
    }
    return errors.get(end_reason, InvalidJob(f"The message of job {job_id} was refused"))
