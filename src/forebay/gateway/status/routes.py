"""What the status page reads, and the probes and metrics."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from prometheus_client import generate_latest
from pydantic import BaseModel

from forebay.gateway.bodies import respond
from forebay.gateway.dependencies import Authorized, state_of
from forebay.gateway.errors import ApiError, not_found
from forebay.gateway.jobs import is_own_job
from forebay.gateway.status.overview import Overview, read_overview
from forebay.queue.admin.explain import Explanation, explain
from forebay.queue.records import LONGEST_NAME

router = APIRouter(tags=["Status"])

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Why(Explanation):
    words: list[str]


class ProbeReply(BaseModel):
    status: str


@router.get("/status/overview", response_model=Overview)
async def overview(request: Request, principal: Authorized) -> Response:
    """Return what the status page shows: all to the operator, and its own to a tenant. The fields may change."""
    state = state_of(request)
    return respond(await asyncio.to_thread(read_overview, state.blocking_client, principal, state.settings))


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
