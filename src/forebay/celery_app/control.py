"""Celery's remote control, with revokes that are stored in Redis and so need no worker to remember them."""

from collections import ChainMap
from contextlib import nullcontext
from functools import partial
from typing import Any

from celery.app import control
from celery.platforms import signals
from celery.utils.functional import maybe_list
from celery.worker import state as celery_state
from kombu import pidbox

from forebay.queue.admin import controls
from forebay.queue.connection import connect
from forebay.queue.records import check_name
from forebay.task_context.job import fencing_job
from forebay.task_context.worker import WorkerHandle, retry_while_redis_is_down

_ON_ACTIVE_JOBS = ("active", "query_task", "terminate")


def _store_revokes(app: Any, job_ids: list[str]) -> list[str]:
    """Store the revokes in Redis, and return the ids of the jobs that had not started."""
    # A chord that fails its body goes on to revoke it, and the failure is still on its way behind the fence.
    if job := fencing_job():
        job_ids = [job_id for job_id in job_ids if job_id not in job.commit.results]
    job_ids = [check_name("id", job_id) for job_id in job_ids]
    url = app.settings.shared_redis_url
    with connect(url) as client:
        stages = retry_while_redis_is_down(url, lambda: controls.revoke(client, job_ids))
    return [job_id for job_id, stage in zip(job_ids, stages, strict=True) if stage in ("waiting", "delayed")]


def _on_revoke(
    state: Any, task_id: Any, terminate: bool = False, signal: Any = None, removed: list[str] | None = None, **_: Any
) -> dict[str, str]:
    """Handle a revoke in a worker. If `removed` is given it is stored already, and a repeat could hit a reused id."""
    job_ids = [str(each) for each in maybe_list(task_id) or ()]
    removed = _store_revokes(state.app, job_ids) if removed is None else removed
    # For Flower, since no worker will ever see these jobs.
    for job_id in removed if state.consumer.event_dispatcher else ():
        state.consumer.event_dispatcher.send("task-revoked", uuid=job_id, terminated=False, signum=None, expired=False)
    celery_state.revoked.update(job_ids)
    # Redis tells the worker that holds a job to stop it, but a broadcast has no lease.
    for request in tuple(celery_state.active_requests) if terminate else ():
        if request.id in job_ids and not hasattr(request.message.delivery_tag, "job"):
            request.terminate(state.consumer.pool, signal=signals.signum(signal or "TERM"))
    return {"ok": f"tasks {set(job_ids)} flagged as revoked"}


def _with_all_jobs(handler: Any, state: Any, **arguments: Any) -> Any:
    with WorkerHandle.running.jobs_shown() if WorkerHandle.running else nullcontext():
        return handler(state, **arguments)


class _Mailbox(pidbox.Mailbox):
    def Node(self, *args: Any, handlers: Any = None, **options: Any) -> Any:
        handlers = handlers or {}
        own = {name: partial(_with_all_jobs, handlers[name]) for name in _ON_ACTIVE_JOBS if name in handlers}
        return super().Node(*args, handlers=ChainMap({"revoke": _on_revoke, **own}, handlers), **options)


class Control(control.Control):
    """Celery's control interface, for an app that has `settings`."""

    Mailbox = _Mailbox

    def revoke(
        self, task_id: Any, destination: Any = None, terminate: bool = False, signal: Any = "SIGTERM", **options: Any
    ) -> Any:
        removed = _store_revokes(self.app, [str(each) for each in maybe_list(task_id) or ()])
        arguments = {"task_id": task_id, "terminate": terminate, "signal": signal, "removed": removed}
        return self.broadcast("revoke", destination=destination, arguments=arguments, **options)
