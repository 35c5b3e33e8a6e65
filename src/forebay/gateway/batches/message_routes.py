"""Serves Anthropic's Message Batches. One is a batch like any other, whose file the gateway writes itself."""

import asyncio
import hashlib
import json
from datetime import UTC, datetime
from functools import partial
from itertools import chain
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from forebay import strict_json
from forebay.batch.downloads import ERROR, OUTPUT, lines_in, stored_results
from forebay.batch.remote_store import PART_BYTES, ContentGone
from forebay.files.source import InMemory
from forebay.gateway import models
from forebay.gateway.auth import Principal
from forebay.gateway.batches.routes import REMEMBER_SECONDS, is_retry
from forebay.gateway.batches.rows import CANCELLED, EXPIRED
from forebay.gateway.batches.validation import validate
from forebay.gateway.bodies import as_model, read_object, respond
from forebay.gateway.dependencies import Authorized, check_count, json_body, paging, state_of
from forebay.gateway.errors import ApiError, invalid_value, not_found, over_quota, results_gone
from forebay.gateway.files import records
from forebay.gateway.files.records import BATCH_ID, BATCH_KIND, Item, WrittenFile
from forebay.gateway.files.routes import remove_item
from forebay.gateway.files.store import content_of
from forebay.gateway.files.store_requests import read_for_download
from forebay.gateway.state import GatewayState
from forebay.protocol.routes import MESSAGE
from forebay.queue.scripts import in_batches

router = APIRouter(prefix=f"{MESSAGE.path}/batches", tags=["Message Batches"])

_FILENAME = "message-batch.jsonl"
_ENDS = ("completed", "failed", "expired", "cancelled")
_STOPS = {CANCELLED: "canceled", EXPIRED: "expired"}
_LINES = "application/x-jsonl"


class MessageRow(BaseModel):
    model_config = ConfigDict(strict=True)

    custom_id: str = Field(min_length=1, max_length=64)
    params: dict[str, Any] = Field(description="The request, as /v1/messages takes it.")


class NewMessageBatch(BaseModel):
    model_config = ConfigDict(strict=True)

    requests: list[MessageRow] = Field(min_length=1)


class MessageCounts(BaseModel):
    processing: int
    succeeded: int
    errored: int
    canceled: int
    expired: int


class MessageBatch(BaseModel):
    id: str
    type: Literal["message_batch"] = "message_batch"
    processing_status: Literal["in_progress", "canceling", "ended"]
    request_counts: MessageCounts
    created_at: str
    expires_at: str
    ended_at: str | None
    cancel_initiated_at: str | None
    archived_at: None = None
    results_url: str | None = Field(description="A path, since a gateway cannot know its address behind a proxy.")


class MessageBatchList(BaseModel):
    data: list[MessageBatch]
    first_id: str | None
    last_id: str | None
    has_more: bool


class DeletedMessageBatch(BaseModel):
    id: str
    message_batch_id: str
    type: Literal["message_batch_deleted"] = "message_batch_deleted"


_EXAMPLE = {"requests": [{"custom_id": "a", "params": MESSAGE.canary}]}


@router.post("", response_model=MessageBatch, openapi_extra=json_body(NewMessageBatch, _EXAMPLE))
async def create_message_batch(request: Request, principal: Authorized) -> Response:
    """Run some requests for messages as a batch. A bad request fails alone, later."""
    state, tenant = state_of(request), principal.tenant
    given = await read_object(request, tenant, state.settings.gateway.max_body_bytes)
    content, facts = await asyncio.to_thread(_as_file, given, principal, state.settings.gateway.max_rows)
    digest = hashlib.sha256(json.dumps([tenant, facts.pop("digest")]).encode()).hexdigest()
    batch = await records.made_batch(tenant, digest).send(state.client) if is_retry(request) else None
    if batch is None:
        principal.check_budget()
        await check_count(state, principal, BATCH_KIND, "batches")
        asked = models.NewBatch(input_file_id=await _store(state, principal, content), endpoint=MESSAGE.path)
        terms = records.batch_terms(tenant, principal.lane(None, "batch", "batch"), asked, _FILENAME)
        batch = await records.create_batch(
            principal.sender,
            asked,
            terms,
            digest,
            may_be_made=is_retry(request),
            remember_seconds=REMEMBER_SECONDS,
            messages=facts,
        ).send(state.client)
    if batch is None:
        raise ApiError(409, "file_not_found", "The batch's file was deleted while the batch was being made")
    return respond(_shown(batch))


@router.get("", response_model=MessageBatchList)
async def list_message_batches(
    request: Request,
    principal: Authorized,
    after_id: str = "",
    before_id: str = "",
    limit: Annotated[int, Query(ge=1, le=1000)] = 20,
) -> Response:
    """List the tenant's message batches, newest first."""
    if (edge := before_id or after_id) and not BATCH_ID.fullmatch(edge):
        raise invalid_value("before_id" if before_id else "after_id", "That has to be the id of a batch")
    call = records.page(principal.tenant, "message_batch", edge, limit + 1, newest_first=not before_id)
    found = await call.send(state_of(request).client)
    page = found[:limit][:: -1 if before_id else 1]
    edges: dict[str, Any] = paging(page, limit) | {"has_more": len(found) > limit}
    return respond(MessageBatchList(data=list(map(_shown, page)), **edges))


@router.get("/{batch_id}", response_model=MessageBatch)
async def retrieve_message_batch(request: Request, principal: Authorized, batch_id: str) -> Response:
    """Say how far a message batch has come."""
    return respond(_shown(await _own(request, principal, batch_id)))


@router.post("/{batch_id}/cancel", response_model=MessageBatch)
async def cancel_message_batch(request: Request, principal: Authorized, batch_id: str) -> Response:
    """Stop a message batch. It keeps the answers that it has."""
    await _own(request, principal, batch_id)
    if not (batch := await records.cancel_batch(principal.scope, batch_id).send(state_of(request).client)):
        raise not_found("batch", batch_id)
    return respond(_shown(batch))


@router.delete("/{batch_id}", response_model=DeletedMessageBatch)
async def delete_message_batch(request: Request, principal: Authorized, batch_id: str) -> Response:
    """Delete a message batch that has ended, with its requests and its results."""
    if (batch := await _ended(request, principal, batch_id)).tenant != principal.tenant:
        raise ApiError(403, "not_the_owner", "Only its own tenant can delete a batch")
    for item_id in (*map(batch.fields.get, ("input", "output_file_id", "error_file_id")), batch_id):
        if item_id:
            await remove_item(state_of(request), item_id)
    return respond(DeletedMessageBatch(id=batch_id, message_batch_id=batch_id))


@router.get("/{batch_id}/results", response_class=Response, responses={200: {"content": {_LINES: {}}}})
async def download_message_results(request: Request, principal: Authorized, batch_id: str) -> Response:
    """Get the results of a message batch that has ended, as JSON Lines in no set order."""
    state = state_of(request)
    await _ended(request, principal, batch_id)
    stored = stored_results(state.blocking_client, batch_id, partial(read_for_download, state.store), [OUTPUT, ERROR])
    pieces = map(b"".join, in_batches(map(_result_in, lines_in(stored)), len, PART_BYTES))
    try:
        # Read before the status goes out, which can then say that the store is away.
        first = await asyncio.to_thread(next, pieces, b"")
    except ContentGone:
        raise results_gone() from None
    return StreamingResponse(chain([first], pieces), media_type=_LINES)


def _as_file(given: dict[str, Any], principal: Principal, most_rows: int) -> tuple[bytes, dict[str, Any]]:
    """Check all that would fail a whole batch, for which this API has no status. Return its file and its facts."""
    rows = as_model(NewMessageBatch, given).requests
    content = "".join(json.dumps({"custom_id": row.custom_id, "body": row.params}) + "\n" for row in rows).encode()
    found = validate(InMemory("requests", content), None, MESSAGE.path, principal, most_rows, lambda: True)
    for error in found.errors:
        place = f"requests.{error.line - 1}" if error.line else "requests"
        status, reason = 404 if error.code == "model_not_found" else 400, error.message.partition(": ")[2]
        raise ApiError(status, error.code, f"{place}: {reason or error.message}", param=place)
    model = json.dumps(found.models.pop() if len(found.models) == 1 else None)
    return content, {"total": found.total, "model": model, "digest": hashlib.sha256(content).hexdigest()}


async def _store(state: GatewayState, principal: Principal, content: bytes) -> str:
    quota = principal.limits.max_stored_bytes
    file_id, stored = await records.begin_file(principal.tenant, "batch").send(state.client)
    if quota is None or stored + len(content) <= quota:
        await asyncio.to_thread(state.store.put, content_of(file_id), content)
        written = WrittenFile(file_id, len(content), _FILENAME, state.settings.gateway.keep_seconds)
        if await records.publish_file(written, quota).send(state.client):
            return file_id
    await remove_item(state, file_id)
    raise over_quota(quota or 0, "Delete some batches.")


async def _own(request: Request, principal: Principal, batch_id: str) -> Item:
    client = state_of(request).client
    batch = BATCH_ID.fullmatch(batch_id) and await records.read(principal.scope, batch_id).send(client)
    if not batch or "is_messages" not in batch.fields:
        raise not_found("batch", batch_id)
    return batch


async def _ended(request: Request, principal: Principal, batch_id: str) -> Item:
    batch = await _own(request, principal, batch_id)
    if batch.fields["status"] not in _ENDS:
        raise ApiError(400, "batch_not_ended", "The batch has not ended. Wait for that, or cancel it first")
    return batch


def _shown(batch: Item) -> MessageBatch:
    status = batch.fields["status"]
    total, completed, failed, cancelled, expired = (
        int(batch.fields.get(name, 0)) for name in ("total", "completed", "failed", "cancelled_rows", "expired_rows")
    )

    def moment(name: str) -> Any:
        at = batch.fields.get(f"{name}_at")
        return at and datetime.fromtimestamp(int(at), UTC).isoformat().replace("+00:00", "Z")

    return MessageBatch(
        id=batch.id,
        processing_status="ended" if status in _ENDS else "canceling" if status == "cancelling" else "in_progress",
        request_counts=MessageCounts(
            processing=total - completed - failed,
            succeeded=completed,
            errored=failed - cancelled - expired,
            canceled=cancelled,
            expired=expired,
        ),
        created_at=moment("created"),
        expires_at=moment("expires"),
        ended_at=moment(status) if status in _ENDS else None,
        cancel_initiated_at=moment("cancelling"),
        results_url=f"{router.prefix}/{batch.id}/results" if status in _ENDS else None,
    )


def _result_in(line: bytes) -> bytes:
    """Return a line of a batch's files as Anthropic's API has it."""
    row = json.loads(line)
    response, error = row["response"], row["error"]
    if error and error["code"] in _STOPS:
        result: dict[str, Any] = {"type": _STOPS[error["code"]]}
    elif error:
        result = {"type": "errored", "error": ApiError(500, error["code"], error["message"]).body_for(MESSAGE)}
    elif response["status_code"] == 200:
        result = {"type": "succeeded", "message": response["body"]}
    else:
        result = {"type": "errored", "error": response["body"]}
    return strict_json.dumps({"custom_id": row["custom_id"], "result": result}).encode() + b"\n"
