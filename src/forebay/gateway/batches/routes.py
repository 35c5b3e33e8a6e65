"""Serves OpenAI's routes for creating, reading, listing and cancelling batches."""

import asyncio
import hashlib
import json
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response

from forebay.gateway import models
from forebay.gateway.auth import Principal
from forebay.gateway.bodies import SMALL_BODY_BYTES, as_model, read_object, respond
from forebay.gateway.dependencies import Authorized, check_count, json_body, paging, state_of
from forebay.gateway.errors import ApiError, invalid_value, not_found
from forebay.gateway.files import records
from forebay.gateway.files.records import BATCH_ID, BATCH_KIND, Item
from forebay.gateway.files.routes import own_file
from forebay.gateway.files.store import StoredFile
from forebay.gateway.webhooks import check_url
from forebay.protocol.routes import CHAT

router = APIRouter(prefix="/v1/batches", tags=["Batches"])

REMEMBER_SECONDS = 900
"""How long a request is remembered for its retries, which is longer than OpenAI's SDK waits for a reply."""
IDEMPOTENCY_SECONDS = 86_400
_EXAMPLE = {"input_file_id": "file-ID", "endpoint": CHAT.path}


@router.post("", response_model=models.Batch, openapi_extra=json_body(models.NewBatch, _EXAMPLE))
async def create_batch(
    request: Request, principal: Authorized, idempotency_key: Annotated[str, Header(max_length=256)] = ""
) -> Response:
    """Run the requests in a file. Sent again under the same Idempotency-Key, it gives the same batch."""
    state = state_of(request)
    asked = as_model(models.NewBatch, await read_object(request, principal.tenant, 2 * SMALL_BODY_BYTES))
    if asked.window_seconds > models.LONGEST_WINDOW_SECONDS:
        raise invalid_value("completion_window", "'completion_window' is at most 30d")
    if asked.webhook_url is not None:
        check_url(state.settings, principal.tenant, asked.webhook_url)
    may_be_made = bool(idempotency_key) or is_retry(request)
    digest = hashlib.sha256(json.dumps([principal.tenant, idempotency_key or asked.model_dump()]).encode()).hexdigest()
    # Before the checks, since the first request may have spent the budget, and its file may be gone.
    batch = await records.made_batch(principal.tenant, digest).send(state.client) if may_be_made else None
    if batch is None:
        file = (await own_file(state, principal, asked.input_file_id, "input_file_id")).as_file()
        await asyncio.to_thread(StoredFile(state.store, file.id, file.bytes).start, 1)
        principal.check_budget()
        await check_count(state, principal, BATCH_KIND, "batches")
        seconds = IDEMPOTENCY_SECONDS if idempotency_key else REMEMBER_SECONDS
        terms = records.batch_terms(principal.tenant, principal.lane(None, "batch", "batch"), asked, file.filename)
        call = records.create_batch(
            principal.sender, asked, terms, digest, may_be_made=may_be_made, remember_seconds=seconds
        )
        batch = await call.send(state.client)
    if batch is None:
        raise not_found("file", asked.input_file_id, "input_file_id")
    if batch.request != asked:
        raise ApiError(409, "idempotency_conflict", "This Idempotency-Key has been used for another batch")
    return respond(batch.as_batch())


@router.get("", response_model=models.BatchList)
async def list_batches(
    request: Request, principal: Authorized, after: str = "", limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> Response:
    """List the tenant's batches, newest first."""
    if after and not BATCH_ID.fullmatch(after):
        raise invalid_value("after", "'after' has to be the id of a batch")
    found = await records.page(principal.tenant, BATCH_KIND, after, limit + 1).send(state_of(request).client)
    return respond(models.BatchList(data=[item.as_batch() for item in found[:limit]], **paging(found, limit)))


@router.get("/{batch_id}", response_model=models.Batch)
async def retrieve_batch(request: Request, principal: Authorized, batch_id: str) -> Response:
    """Say how far a batch has come."""
    return respond((await _own_batch(request, principal, batch_id)).as_batch())


@router.post("/{batch_id}/cancel", response_model=models.Batch)
async def cancel_batch(request: Request, principal: Authorized, batch_id: str) -> Response:
    """Stop a batch. Its answers so far go to the output file, and the other rows to the error file."""
    client = state_of(request).client
    await _own_batch(request, principal, batch_id)
    found = await records.cancel_batch(principal.scope, batch_id).send(client)
    if not found:
        raise not_found("batch", batch_id)
    batch = found.as_batch()
    if batch.status not in ("cancelling", "cancelled"):
        raise ApiError(409, "batch_not_cancellable", f"The batch is {batch.status}, and so cannot be cancelled")
    return respond(batch)


def is_retry(request: Request) -> bool:
    """Return whether an SDK has sent this before. OpenAI's and Anthropic's send no key then, only a count."""
    return request.headers.get("x-stainless-retry-count", "0") != "0"


async def _own_batch(request: Request, principal: Principal, batch_id: str) -> Item:
    client = state_of(request).client
    batch = BATCH_ID.fullmatch(batch_id) and await records.read(principal.scope, batch_id).send(client)
    if not batch or batch.is_handed:
        raise not_found("batch", batch_id)
    return batch
