"""`forebay jobs` lists the jobs that have no outcome yet."""

from enum import StrEnum
from typing import Annotated

import typer

from forebay.cli import flags
from forebay.cli.admin.shared_redis import shared_redis
from forebay.humanize import duration
from forebay.terminal import say, say_json, table


class Stage(StrEnum):
    waiting = "waiting"
    delayed = "delayed"
    running = "running"


def jobs(
    stage: Annotated[
        Stage, typer.Option("--stage", help="Delayed jobs wait for a retry, or for their time.")
    ] = Stage.waiting,
    tenant: Annotated[str | None, typer.Option("--tenant", metavar="NAME", help="Those of this tenant.")] = None,
    lane: Annotated[str | None, typer.Option("--lane", metavar="LANE", help="Those in this lane.")] = None,
    batch: Annotated[str | None, typer.Option("--batch", metavar="ID", help="Those of this batch.")] = None,
    limit: Annotated[int, typer.Option("--limit", min=1, max=1000, metavar="N", help="The first N.")] = 50,
    as_json: flags.Json = False,
    redis_url: flags.RedisUrl = None,
) -> None:
    """List the jobs that wait, are delayed or run. The rows that a batch has yet to send are no jobs so far."""
    from forebay.queue.admin.jobs import list_jobs
    from forebay.queue.batches.controls import checked_lane

    with shared_redis(redis_url) as client:
        page = list_jobs(client, stage.value, tenant=tenant, lane=lane and checked_lane(lane), batch=batch, limit=limit)
    if as_json:
        say_json(page.model_dump())
        return
    rows = [
        (j.id, j.task, j.tenant, j.lane, duration(j.age_seconds), j.failed_attempts, j.last_error) for j in page.jobs
    ]
    say(
        table(("ID", "TASK", "TENANT", "LANE", "AGE", "FAILED", "LAST ERROR"), rows)
        if rows
        else f"No such job is {stage}."
    )
    if page.goes_on_at is not None:
        say("There may be more. Raise --limit, or name a tenant, a lane or a batch.")
