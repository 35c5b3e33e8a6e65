"""The state of the whole queue as one caller may see it, and the probes and metrics."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from prometheus_client import generate_latest
from pydantic import BaseModel

from forebay.gateway.bodies import report, respond
from forebay.gateway.dependencies import Authorized, state_of
from forebay.gateway.errors import ApiError, not_found
from forebay.gateway.files.records import scope_of
from forebay.gateway.jobs import is_own_job
from forebay.gateway.status.health import Health, read_health
from forebay.queue.admin.explain import Explanation, explain
from forebay.queue.admin.status_models import Backlog
from forebay.queue.records import LONGEST_NAME
from forebay.queue.scripts import ScriptCall

router = APIRouter(tags=["Status"])

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Overview(Backlog):
    tenant: str | None
    """This is None for the operator."""
    dead_letters: int
    batches_with_failures: int
    failed_rows: int
    """The rows of those batches that have no answer."""
    step_seconds: float
    starts_at: float
    tokens_a_second: list[float]
    """The rate in each step, oldest first."""
    spent_tokens: int
    token_budget: int | None


class Why(Explanation):
    words: list[str]


class ProbeReply(BaseModel):
    status: str


@router.get("/status/health", response_model=Health)
def health_of_the_queue(request: Request, principal: Authorized) -> Response:
    """Say whether all is well, and otherwise what is wrong, since when, and what to do."""
    return report(read_health(state_of(request).readings, principal))


@router.get("/status/overview", response_model=Overview)
def overview(request: Request, principal: Authorized) -> Response:
    """Count the work and the failures: all for the operator, and its own for a tenant. The fields may change."""
    state, tenant = state_of(request), principal.scope
    pace, step_ms, first_ms = ScriptCall("read_pace", {"tenant": scope_of(tenant)}, list).run(state.blocking_client)
    rows = [batch.rows for batch in state.readings.failed_batches() if tenant in (None, batch.tenant)]
    return report(
        Overview(
            **dict(state.readings.snapshot().status.backlog_of(tenant)),
            tenant=tenant,
            dead_letters=sum(tenant in (None, letter.tenant) for letter in state.readings.letters()),
            batches_with_failures=len(rows),
            failed_rows=sum(rows),
            step_seconds=step_ms / 1000,
            starts_at=first_ms / 1000,
            tokens_a_second=[tokens * 1000 / step_ms for tokens in pace],
            spent_tokens=principal.spent_tokens,
            token_budget=principal.limits.token_budget,
        )
    )


@router.get("/status/why", response_model=Why)
async def why(request: Request, principal: Authorized, job: Annotated[str, Query(min_length=1)]) -> Response:
    """Say why a job is waiting."""
    if len(job) > LONGEST_NAME or not job.isprintable():
        raise not_found("job", job)
    found = await asyncio.to_thread(explain, state_of(request).blocking_client, job, principal.scope)
    if found.stage == "unknown" or not (
        principal.is_operator or found.tenant == principal.tenant or is_own_job(principal, job)
    ):
        raise not_found("job", job)
    return respond(Why(**dict(found), words=list(found.in_words())))


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(request: Request, principal: Authorized) -> Response:
    """Return the metrics for Prometheus. It needs the operator's key."""
    if not principal.is_operator:
        raise ApiError(403, "operator_only", "The metrics name every tenant, so they need gateway.operator_key")
    return Response(generate_latest(state_of(request).metrics.registry), media_type=_METRICS_TYPE)


@router.get("/healthz", response_model=ProbeReply, openapi_extra={"security": []})
async def health() -> Response:
    """Say that the process answers. An outage of Redis or of a server is no reason to restart it."""
    return respond(ProbeReply(status="alive"))


@router.get("/readyz", response_model=ProbeReply, openapi_extra={"security": []})
async def readiness(request: Request) -> Response:
    """Say that Redis answers. The gateway is ready with no server, since its requests are what starts one."""
    await state_of(request).client.execute_command("PING")
    return respond(ProbeReply(status="ready"))
