"""Previews and starts a batch from an uploaded table or file of requests."""

import asyncio
import hashlib
import json
import math
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request, Response
from pydantic import Field

from forebay.errors import ConfigurationError
from forebay.gateway import models
from forebay.gateway.auth import Principal
from forebay.gateway.batches.control_routes import find_own, show_batch
from forebay.gateway.batches.routes import IDEMPOTENCY_SECONDS
from forebay.gateway.bodies import SMALL_BODY_BYTES, as_model, read_object, respond
from forebay.gateway.dependencies import Authorized, acting, check_count, json_body, state_of
from forebay.gateway.errors import invalid_value, not_found
from forebay.gateway.files import records
from forebay.gateway.files.records import BATCH_KIND, WrittenFile
from forebay.gateway.files.routes import over_its_quota, own_file, remove_item, room_for_a_file
from forebay.gateway.files.uploads import checked_charset
from forebay.gateway.state import GatewayState
from forebay.gateway.tables.orders import Preview, Reading, Recipe, StoredInput
from forebay.queue.batches.deadlines import seconds_until
from forebay.queue.batches.reports import BatchDetails
from forebay.queue.connection import REDIS_ERRORS
from forebay.settings.values import Lane

router = APIRouter(prefix="/batches", tags=["Batch controls"])

_EXAMPLE = {"file_id": "file-ID", "template": "Sum up: {{ review }}", "max_tokens": 200}


class Table(Recipe, Reading):
    file_id: str = Field(max_length=256, description="An upload of /v1/files: CSV, TSV, Excel, Parquet, JSON or text.")


class NewTableBatch(Table):
    name: str | None = Field(default=None, min_length=1, max_length=256)
    lane: Lane | None = None
    deadline: str = Field(default="30d", max_length=80, description="Such as 8h. The rows that are left then expire.")
    mends: str | None = Field(
        default=None, max_length=64, description="The batch whose failed rows these are. Its tables get their answers."
    )


@router.post("/preview", response_model=Preview, openapi_extra=json_body(Table, _EXAMPLE))
async def preview_batch(request: Request, principal: Authorized) -> Response:
    """Show a file's columns, its first prompts and an estimate, as `forebay run --dry-run` does. Nothing is sent."""
    state, asked = (
        state_of(request),
        as_model(Table, await read_object(request, principal.tenant, 4 * SMALL_BODY_BYTES)),
    )
    return respond(await state.tables.preview(principal.tenant, *await _parts_of(state, principal, asked)))


@router.post("", response_model=BatchDetails, openapi_extra=json_body(NewTableBatch, _EXAMPLE | {"name": "reviews"}))
async def start_batch(
    request: Request, principal: Authorized, idempotency_key: Annotated[str, Header(max_length=256)] = ""
) -> Response:
    """Make a request of each row of a file, and run those as a batch. A row that gives no request fails alone.

    It answers once the requests are stored. The same Idempotency-Key and file give the same batch again,
    whatever the other fields say.
    """
    state = state_of(request)
    asked = as_model(NewTableBatch, await read_object(request, principal.tenant, 4 * SMALL_BODY_BYTES))
    digest = hashlib.sha256(json.dumps([principal.tenant, idempotency_key, asked.file_id]).encode()).hexdigest()
    batch = await records.made_batch(principal.tenant, digest).send(state.client) if idempotency_key else None
    if batch is None:
        lane = asked.lane or principal.lane(None, "batch", "batch")
        principal.check_batch_lane(lane)
        principal.check_budget()
        mends = asked.mends and (await asyncio.to_thread(find_own, state, principal, asked.mends)).id
        window = _window_of(asked.deadline)
        await check_count(state, principal, BATCH_KIND, "batches")
        table, recipe, reading = await _parts_of(state, principal, asked)
        file_id, endpoint = await _requests_of(state, principal, table, recipe, reading)
        new = models.NewBatch(input_file_id=file_id, endpoint=endpoint, completion_window=window)
        terms = records.batch_terms(principal.tenant, lane, new, asked.name or table.filename)
        remembering: dict[str, Any] = {"may_be_made": bool(idempotency_key), "remember_seconds": IDEMPOTENCY_SECONDS}
        batch = await records.create_batch(principal.sender, new, terms, digest, mends=mends, **remembering).send(
            state.client
        )
        if batch is None or batch.request.input_file_id != file_id:
            # The same request has been quicker.
            await remove_item(state, file_id)
    if batch is None:
        raise not_found("file", asked.file_id, "file_id")
    batch_id = batch.id
    return await acting(request, lambda: show_batch(request, principal, batch_id))


def _window_of(deadline: str) -> str:
    try:
        seconds = math.ceil(seconds_until(deadline))
    except ConfigurationError as error:
        raise invalid_value("deadline", str(error)) from None
    if seconds > models.LONGEST_WINDOW_SECONDS:
        raise invalid_value("deadline", "The deadline has to be within 30 days")
    return f"{seconds}s"


async def _parts_of(state: GatewayState, principal: Principal, asked: Table) -> tuple[StoredInput, Recipe, Reading]:
    item = await own_file(state, principal, asked.file_id, "file_id")
    table = StoredInput(id=item.id, size=item.as_file().bytes, **json.loads(item.fields["facts"]))
    recipe = Recipe(**asked.model_dump(include=set(Recipe.model_fields)))
    reading = Reading(**asked.model_dump(include=set(Reading.model_fields)))
    reading.encoding = reading.encoding and checked_charset(reading.encoding, "encoding")
    if principal.limits.models:
        recipe.model = principal.with_model({"model": recipe.model})["model"]
    return table, recipe, reading


async def _requests_of(
    state: GatewayState, principal: Principal, table: StoredInput, recipe: Recipe, reading: Reading
) -> tuple[str, str]:
    """Store the table's requests as a file of the tenant's, and return its id and their route."""
    await check_count(state, principal, "batch", "uploads")
    file_id, stored = await records.begin_file(principal.tenant, "batch").send(state.client)
    try:
        room = room_for_a_file(state, principal, stored)[0]
        made = await state.tables.convert(principal.tenant, table, recipe, reading, file_id, room)
        recipe.has_types = made.has_types
        name, keep_seconds = f"{table.filename[:200]}.requests.jsonl", state.settings.gateway.keep_seconds
        written = WrittenFile(file_id, made.size, name, keep_seconds, recipe=recipe.model_dump())
        if not await records.publish_file(written, principal.limits.max_stored_bytes).send(state.client):
            raise over_its_quota(principal)
    except Exception:
        with suppress(*REDIS_ERRORS):
            await remove_item(state, file_id)
        raise
    return file_id, made.endpoint
