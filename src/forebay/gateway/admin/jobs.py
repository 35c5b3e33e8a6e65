"""Finds, explains and cancels jobs of every kind: a tenant's own, and for the operator all. It shows no prompt."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from forebay.gateway.admin.dead_letters import Letter, letter_for
from forebay.gateway.auth import Principal
from forebay.gateway.bodies import report
from forebay.gateway.dependencies import Authorized, Name, acting, json_body, small_body, state_of
from forebay.gateway.errors import not_found
from forebay.gateway.files.records import BATCH_ID
from forebay.gateway.jobs import is_own_job
from forebay.queue import producer
from forebay.queue.admin import controls
from forebay.queue.admin.dead_letters import read_dead_letters
from forebay.queue.admin.explain import Explanation, explain
from forebay.queue.admin.jobs import JobPage, OpenJob, OpenStage, list_jobs, read_jobs
from forebay.queue.connection import Redis
from forebay.queue.records import LONGEST_NAME
from forebay.settings.values import Lane

router = APIRouter(tags=["Job controls"])

Id = Annotated[str, Field(min_length=1, max_length=LONGEST_NAME)]


class JobDetails(BaseModel):
    why: Explanation
    words: list[str]
    """The same as `forebay why` prints it."""
    job: OpenJob | None
    """This is None unless the queue has it."""
    dead_letter: Letter | None
    retried_as: str | None


class ChosenJobs(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    ids: list[Id] = Field(min_length=1, max_length=200)


class Cancelled(BaseModel):
    cancelled: int
    jobs: dict[str, controls.Stage]
    """The stage that each was in. One that has ended, or is not the caller's, is `unknown` and is left alone."""


@router.get("/jobs", response_model=JobPage)
def list_open_jobs(
    request: Request,
    principal: Authorized,
    stage: OpenStage = "waiting",
    tenant: Name | None = None,
    lane: Lane | None = None,
    batch: Annotated[str | None, Query(pattern=f"^{BATCH_ID.pattern}$")] = None,
    start: Annotated[int, Query(ge=0, le=10**9)] = 0,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
) -> Response:
    """List the jobs that wait, are delayed or run, as `forebay jobs` does."""
    client, whose = state_of(request).blocking_client, principal.scope or tenant
    return report(list_jobs(client, stage, tenant=whose, lane=lane, batch=batch, start=start, limit=limit))


@router.get("/job", response_model=JobDetails)
def show_job(request: Request, principal: Authorized, job_id: Annotated[Name, Query(alias="id")]) -> Response:
    """Show a job's attempts, why it waits, and its dead letter if it has failed."""
    state = state_of(request)
    if not job_id.isprintable():
        raise not_found("job", job_id)
    client = state.blocking_client
    found = explain(client, job_id, principal.scope, state.readings.snapshot().status)
    job, letter = next(iter(read_jobs(client, [job_id])), None), next(iter(read_dead_letters(client, [job_id])), None)
    is_own = principal.tenant in (found.tenant, letter and letter.tenant) or is_own_job(principal, job_id)
    if (found.stage == "unknown" and not letter) or not (principal.is_operator or is_own):
        raise not_found("job", job_id)
    (latest,) = producer.find_retries([job_id]).run(client)
    return report(
        JobDetails(
            why=found,
            words=list(found.in_words()),
            job=job,
            dead_letter=letter_for(principal, letter) if letter else None,
            retried_as=latest if latest != job_id else None,
        )
    )


@router.post("/jobs/cancel", response_model=Cancelled, openapi_extra=json_body(ChosenJobs, {"ids": ["ID"]}))
async def cancel_jobs(request: Request, principal: Authorized) -> Response:
    """Cancel jobs that wait or run, as `forebay cancel` does."""
    ids = (await small_body(request, principal, ChosenJobs)).ids
    return report(await acting(request, lambda: _cancel(state_of(request).blocking_client, principal, ids)))


def _cancel(client: Redis, principal: Principal, ids: list[str]) -> Cancelled:
    found = read_jobs(client, [each for each in dict.fromkeys(ids) if each.isprintable()])
    own = [job.id for job in found if principal.scope in (None, job.tenant)]
    stages = dict(zip(own, controls.revoke(client, own, reason="cancelled"), strict=True))
    cancelled = sum(stage not in ("ended", "unknown") for stage in stages.values())
    return Cancelled(cancelled=cancelled, jobs={each: stages.get(each, "unknown") for each in ids})
