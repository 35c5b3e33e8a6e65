"""A job that the queue ended without running it still has to fail its chain and chord, and call its errbacks."""

import json
from typing import Any

from celery.app.task import Context

from forebay.errors import InvalidJob, KilledWorker
from forebay.queue.outcomes import KILLED_WORKER
from forebay.runtime.held import HeldJob, on_behalf_of
from forebay.runtime.messages import DEPTH_HEADER, read_body


def request_of(job: HeldJob) -> Any:
    """What the job would have seen as `self.request`."""
    message = json.loads(job.lease.message)
    args, kwargs, canvas = read_body(message)
    delivery = {"routing_key": job.lease.queue}
    return Context(message["headers"] | canvas, id=job.lease.id, args=args, kwargs=kwargs, delivery_info=delivery)


def tell_followers(backend: Any, job: HeldJob) -> None:
    job_id = job.lease.id
    request = request_of(job)
    depth = request.get(DEPTH_HEADER)
    job.depth = depth if isinstance(depth, int) else 0
    with on_behalf_of(job):
        if job.lease.need.fate == "revoked":
            backend.mark_as_revoked(job_id, "revoked", request=request)
        elif job.lease.need.fate == "killed":
            backend.mark_as_failure(job_id, KilledWorker(KILLED_WORKER), request=request)
        else:
            backend.mark_as_failure(job_id, InvalidJob(f"The message of job {job_id} was refused"), request=request)
    # The job's own outcome and dead letter are there already, unless someone has since forgotten them.
    job.ending.results.pop(job_id, None)
    job.ending.cause = None
