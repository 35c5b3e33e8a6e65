"""Lists the jobs that have no outcome yet. It reads no job's arguments."""

import re
from typing import Any, Literal

from pydantic import BaseModel

from forebay.protocol.routes import ROUTES
from forebay.queue.connection import Redis
from forebay.queue.records import decode_name, decode_need, encode_name
from forebay.queue.scripts import ScriptCall

OpenStage = Literal["waiting", "delayed", "running"]

_MOST_CALLS = 20
_ERROR_CLASS = re.compile(rb'"exc_type": ?"(\w+)"')


class OpenJob(BaseModel):
    id: str
    stage: str
    task: str
    model: str | None
    """This is None for a task of a user's, and for the default model."""
    queue: str
    lane: str
    tenant: str
    batch: str | None
    failed_attempts: int
    last_error: str | None
    """The class of the error of its last attempt."""
    deaths: int
    """How often a worker or a server has died while it ran."""
    age_seconds: float
    """The time since it was first due."""
    due_in_seconds: float | None


class JobPage(BaseModel):
    jobs: list[OpenJob]
    goes_on_at: int | None
    """The `start` of the next page, if there is one."""


def list_jobs(
    client: Redis,
    stage: OpenStage,
    *,
    tenant: str | None = None,
    lane: str | None = None,
    batch: str | None = None,
    start: int = 0,
    limit: int = 50,
) -> JobPage:
    """Return waiting jobs by lane and then by line, delayed ones by when they are due, and running ones by id."""
    wanted = {
        "stage": stage,
        "tenant": tenant is not None and encode_name(tenant),
        "lane": lane or False,
        "batch": batch or False,
    }
    page = JobPage(jobs=[], goes_on_at=start)
    for _ in range(_MOST_CALLS):
        if page.goes_on_at is None or len(page.jobs) >= limit:
            break
        more = ScriptCall(
            "list_jobs", wanted | {"start": page.goes_on_at, "count": limit - len(page.jobs)}, _parse
        ).run(client)
        page = JobPage(jobs=page.jobs + more.jobs, goes_on_at=more.goes_on_at)
    return page


def read_jobs(client: Redis, job_ids: list[str]) -> list[OpenJob]:
    """Return those of these jobs that the queue has."""
    return ScriptCall("list_jobs", {"ids": job_ids}, _parse).run(client).jobs


def _parse(reply: list[Any]) -> JobPage:
    return JobPage(goes_on_at=reply[0], jobs=[_job(*each) for each in reply[1]])


def _job(job_id: bytes, stage: bytes, due_ms: int, state: bytes, fields: list[Any]) -> OpenJob:
    queue, lane, tenant, encoded, batch, attempts, deaths, age_ms = fields
    need, error = decode_need(encoded.decode()), _ERROR_CLASS.search(state)
    return OpenJob(
        id=job_id.decode(),
        stage=stage.decode(),
        task=ROUTES[need.kind].task_name if need.kind in ROUTES else need.name,
        model=(need.name or None) if need.kind in ROUTES else None,
        queue=decode_name(queue),
        lane=lane.decode(),
        tenant=decode_name(tenant),
        batch=batch and batch.decode(),
        failed_attempts=int(attempts or 0),
        last_error=error[1].decode() if error else None,
        deaths=int(deaths or 0),
        age_seconds=max(age_ms, 0) / 1000,
        due_in_seconds=max(due_ms, 0) / 1000 if stage == b"delayed" else None,
    )
