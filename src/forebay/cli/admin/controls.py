"""`forebay cancel`, `forebay pause` and `forebay resume`."""

from typing import Annotated

import typer

from forebay.cli import flags
from forebay.cli.admin.shared_redis import checked, shared_redis
from forebay.errors import ConfigurationError, QueueError
from forebay.humanize import counted
from forebay.terminal import say, say_json

_REASON = "cancelled"
_WORDS = {
    "waiting": "cancelled while it waited",
    "delayed": "cancelled before it was due",
    "running": "cancelled while it ran",
    "ended": "has ended already, and keeps its outcome",
    "unknown": "is unknown, so check the id. It is now marked REVOKED, in case it is still to be sent",
}

Queue = Annotated[str, typer.Argument(metavar="QUEUE", help="A Celery queue.")]


def cancel(
    job_ids: Annotated[list[str] | None, typer.Argument(metavar="ID", help="Jobs, waiting or running.")] = None,
    tenant: Annotated[
        str | None, typer.Option("--tenant", metavar="NAME", help="Its batches, and its jobs that have not started.")
    ] = None,
    queue: Annotated[
        str | None, typer.Option("--queue", metavar="NAME", help="With --tenant: in this queue only.")
    ] = None,
    as_json: flags.Json = False,
    redis_url: flags.RedisUrl = None,
) -> None:
    """Revoke jobs, or a tenant's backlog. Their callers see REVOKED."""
    if job_ids and tenant is None and queue is None:
        _cancel_jobs([checked("id", job_id) for job_id in dict.fromkeys(job_ids)], as_json, redis_url)
    elif tenant is not None and not job_ids:
        _cancel_backlog(checked("tenant", tenant), queue, as_json, redis_url)
    else:
        raise ConfigurationError("Give either job ids, or --tenant NAME with or without --queue")


def _cancel_jobs(job_ids: list[str], as_json: bool, redis_url: str | None) -> None:
    from forebay.queue.admin import controls

    with shared_redis(redis_url) as client:
        stages = dict(zip(job_ids, controls.revoke(client, job_ids, reason=_REASON), strict=True))
    missed = [job_id for job_id, stage in stages.items() if stage in ("ended", "unknown")]
    if as_json:
        say_json({"cancelled": len(stages) - len(missed), "jobs": stages})
    else:
        say("\n".join(f"{job_id} {_WORDS[stage]}" for job_id, stage in stages.items()))
    raise typer.Exit(bool(missed))


def _cancel_backlog(tenant: str, only: str | None, as_json: bool, redis_url: str | None) -> None:
    from forebay.queue.admin import controls
    from forebay.queue.admin.status import read_status
    from forebay.queue.admin.tenants import doubt_about
    from forebay.queue.batches.controls import cancel_all_of

    with shared_redis(redis_url) as client:
        queues = [queue for queue in read_status(client).queues if only in (None, queue.name)]
        if not queues:
            raise QueueError(f"The queue {only} has no job and no worker. `forebay status` lists the queues.")
        doubt = doubt_about(client, tenant)
        batches, cancelled = cancel_all_of(client, tenant, only)
        cancelled += sum(controls.purge(client, queue.name, tenant=tenant, reason=_REASON) for queue in queues)
        left = sum(queue.tenants.get(tenant, 0) for queue in read_status(client).queues if only in (None, queue.name))
    unsorted = sum(queue.inbox for queue in queues)
    if as_json:
        say_json({"cancelled": cancelled, "batches": batches, "inbox": unsorted})
        return
    with_batches = f", with {batches:,} {'batch' if batches == 1 else 'batches'}" if batches else ""
    say(f"Cancelled {counted(cancelled, 'job')} of {tenant}{with_batches}. Running jobs go on.")
    if doubt and not cancelled:
        say(doubt)
    if left:
        say(f"Still waiting: {left:,}. They need a worker of their queue, to tell their chains and chords.")
    if unsorted:
        say(
            f"Not looked at: {counted(unsorted, 'message')} from plain Celery that no worker has read yet. "
            "Pause the queue, start a worker and cancel again."
        )


def pause(queue: Queue = "forebay", as_json: flags.Json = False, redis_url: flags.RedisUrl = None) -> None:
    """Start no more jobs from a queue. Running jobs go on, and new ones are still accepted."""
    _set(queue, as_json, redis_url, is_paused=True)


def resume(queue: Queue = "forebay", as_json: flags.Json = False, redis_url: flags.RedisUrl = None) -> None:
    """End a pause."""
    _set(queue, as_json, redis_url, is_paused=False)


def _set(queue: str, as_json: bool, redis_url: str | None, *, is_paused: bool) -> None:
    from forebay.queue.admin import controls
    from forebay.queue.admin.status import read_status

    checked("queue", queue)
    with shared_redis(redis_url) as client:
        known = [state.name for state in read_status(client).queues]
        has_changed = controls.pause(queue, is_paused=is_paused).run(client)
    if as_json:
        say_json({"queue": queue, "is_paused": is_paused, "has_changed": has_changed})
        return
    if is_paused:
        say(f"The queue {queue} is paused." if has_changed else f"The queue {queue} was paused already.")
    else:
        say(f"The queue {queue} runs again." if has_changed else f"The queue {queue} was not paused.")
    if queue not in known:
        say(f"It has no job and no worker at the moment. The queues in use: {', '.join(known)}")
