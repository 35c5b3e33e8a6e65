"""Single jobs, for callers in any language. The gateway keeps nothing of them: an id says whose it is."""

import asyncio
import hashlib
import json
import secrets
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response

from forebay.batch.items import Outcome
from forebay.errors import InvalidJob
from forebay.gateway import models
from forebay.gateway.auth import Principal
from forebay.gateway.bodies import as_model, read_object, respond
from forebay.gateway.dependencies import Authorized, json_body, request_id_for, state_of
from forebay.gateway.errors import RETRY_SECONDS, ApiError, not_found
from forebay.gateway.live.reply import while_connected
from forebay.gateway.outcomes import response_or_error, status_of
from forebay.gateway.state import GatewayState
from forebay.gateway.validation import MOST_MODELS, checked_body
from forebay.gateway.webhooks import PendingWebhook, check_url
from forebay.messages.build import GATEWAY_JOB_ID, make_job
from forebay.messages.parse import REQUEST_ID_HEADER, VERBATIM_HEADER, check_size
from forebay.protocol.requests import Body
from forebay.protocol.routes import CHAT, ROUTE_OF_URL, Route
from forebay.queue import producer
from forebay.queue.admin import controls
from forebay.queue.records import DEFAULT_QUEUE, NewJob, encode_name
from forebay.queue.scripts import ScriptCall
from forebay.system.aio import wait_at_most
from forebay.telemetry import tracing

router = APIRouter(prefix="/v1/jobs", tags=["Jobs"])


@router.post("", response_model=models.Job, openapi_extra=json_body(models.NewJob, {"body": CHAT.canary}))
async def submit_job(
    request: Request, principal: Authorized, idempotency_key: Annotated[str, Header(max_length=256)] = ""
) -> Response:
    """Queue one request. Sent again under the same Idempotency-Key, it gives the same job."""
    state = state_of(request)
    asked = as_model(models.NewJob, await read_object(request, principal.tenant, state.settings.gateway.max_body_bytes))
    job = _job_of(request, principal, asked, idempotency_key)
    is_replay = idempotency_key and (await controls.locate(job.id).send(state.client))[0] != "unknown"
    if not is_replay:
        await admit_job(state, principal, job)
    verdict = await enqueue_job(state, job)
    if verdict == "conflict":
        raise ApiError(409, "idempotency_conflict", "This Idempotency-Key has been used for another job")
    return respond(models.Job(id=job.id, status="queued") if verdict == "accepted" else await _read(state, job.id))


@router.get("/{job_id}", response_model=models.Job)
async def retrieve_job(
    request: Request,
    principal: Authorized,
    job_id: str,
    wait: Annotated[float, Query(ge=0, le=60, description="Seconds to wait for the job's end.")] = 0,
) -> Response:
    """Say where a job is, with its answer once it has one."""
    state = state_of(request)
    job = await _read(state, _own(principal, job_id))
    if wait and job.status in ("queued", "in_progress"):
        async with while_connected(request.receive):
            await _wait_for_end(state, job.retried_as or job_id, wait)
        job = await _read(state, job_id)
    return respond(job)


@router.post("/{job_id}/cancel", response_model=models.Job)
async def cancel_job(request: Request, principal: Authorized, job_id: str) -> Response:
    """Stop a job that waits or runs. One that has ended keeps its outcome."""
    state = state_of(request)
    job = await _read(state, _own(principal, job_id))
    await revoke_job(state, job.retried_as or job_id)
    return respond(await _read(state, job_id))


async def revoke_job(state: GatewayState, job_id: str) -> None:
    await asyncio.to_thread(controls.revoke, state.blocking_client, [job_id], reason="cancelled")


def new_job(request: Request, tenant: str, route: Route, body: Body, job_id: str, lane: str) -> NewJob:
    """Return the job for a request that has been checked and allowed."""
    headers: dict[str, Any] = {VERBATIM_HEADER: True, **tracing.outgoing_headers()}
    if request_id := request_id_for(request, tenant, route):
        headers[REQUEST_ID_HEADER] = request_id
    job = make_job(route.task_name, [body], job_id=job_id, queue=DEFAULT_QUEUE, lane=lane, tenant=tenant, **headers)
    try:
        check_size(len(job.message))
    except InvalidJob as error:
        raise ApiError(413, "too_large", str(error)) from None
    job.size = state_of(request).enqueue_settings.sizer.measure(route, body)
    return job


async def admit_job(state: GatewayState, principal: Principal, job: NewJob) -> None:
    await _check_model(state, job.need.name)
    await state.auth.admit(principal, job.lane or "default", job.size.tokens if job.size else 0)


async def enqueue_job(state: GatewayState, job: NewJob) -> str:
    """Add the job to the queue and return the verdict, or raise the refusal."""
    (verdict,) = await producer.enqueue([job], capacity=state.enqueue_settings.capacity).send(state.client)
    if isinstance(verdict, Exception):
        raise verdict
    return verdict


def is_own_job(principal: Principal, job_id: str) -> bool:
    found = GATEWAY_JOB_ID.fullmatch(job_id)
    return found is not None and found[1] == _digest(principal.tenant)[:24]


def _own(principal: Principal, job_id: str) -> str:
    if not is_own_job(principal, job_id):
        raise not_found("job", job_id)
    return job_id


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _job_of(request: Request, principal: Principal, asked: models.NewJob, key: str) -> NewJob:
    state, route, tenant = state_of(request), ROUTE_OF_URL[asked.url], principal.tenant
    body = principal.allowed_body(route, checked_body(route, asked.body), state.settings)
    lane = principal.lane(
        asked.lane, state.enqueue_settings.model_lanes.get(body.get("model") or "", "default"), "default"
    )
    job_id = f"job_{_digest(tenant)[:24]}{_digest(key)[:32] if key else secrets.token_hex(16)}"
    job = new_job(request, tenant, route, body, job_id, lane)
    job.expires_in_seconds = asked.expires_in_seconds
    if key:
        job.digest = _digest([asked.url, asked.body, asked.lane, asked.webhook_url])
    if asked.webhook_url is not None:
        check_url(state.settings, tenant, asked.webhook_url)
        job.notice = PendingWebhook(job_id, tenant, asked.webhook_url).encode()
    return job


async def _check_model(state: GatewayState, model: str) -> None:
    if not model or model in state.settings.models:
        return
    if not await ScriptCall("may_name_model", {"model": encode_name(model), "most": MOST_MODELS}, bool).send(
        state.client
    ):
        message = f"No server has had the model {model!r}, and jobs wait for {MOST_MODELS} models already"
        raise ApiError(429, "too_many_models", message, param="model", retry_after=RETRY_SECONDS)


async def _read(state: GatewayState, job_id: str) -> models.Job:
    """Read a job. If the operator has run its dead letter again, the status and the answer are those of that run."""
    (latest,) = await producer.find_retries([job_id]).send(state.client)
    named: dict[str, Any] = {"id": job_id, "retried_as": latest if latest != job_id else None}
    stage, _ = await controls.locate(latest).send(state.client)
    if stage not in ("ended", "unknown"):
        return models.Job(**named, status="in_progress" if stage == "running" else "queued")
    stored = await state.client.durably("GET", producer.result_key(latest))
    if not (outcome := stored and Outcome.of_stored(latest, stored)):
        raise not_found("job", job_id)
    return models.Job(**named, status=status_of(outcome), **response_or_error(outcome))


async def _wait_for_end(state: GatewayState, job_id: str, seconds: float) -> None:
    has_ended = asyncio.Event()

    def hear(_: str, stored: bytes) -> None:
        if Outcome.of_stored(job_id, stored):
            has_ended.set()

    state.watcher.watch([job_id], hear)
    try:
        await wait_at_most(seconds, has_ended.wait())
    finally:
        state.watcher.unwatch([job_id], hear)
