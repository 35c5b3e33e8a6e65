"""Serves a batch's rows: the latest results a page at a time, one row's request, and all as a download."""

import asyncio
import json
import time
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from forebay.batch.downloads import ERROR, OUTPUT, job_results, latest_results, stored_results
from forebay.batch.remote_store import PART_BYTES
from forebay.batch.result_rows import ResultRow, result_row
from forebay.gateway.auth import Principal
from forebay.gateway.batches.control_routes import as_api_errors, find_own
from forebay.gateway.bodies import respond
from forebay.gateway.dependencies import Authorized, state_of
from forebay.gateway.errors import ApiError, not_found, without_addresses
from forebay.gateway.files import records
from forebay.gateway.files.store_requests import read_for_download
from forebay.gateway.state import GatewayState
from forebay.gateway.tables.orders import Recipe, StoredInput
from forebay.queue.batches.records import BatchRecord
from forebay.queue.scripts import in_batches
from forebay.tables.cells import as_text

router = APIRouter(prefix="/batches", tags=["Batch controls"])

_TYPES = {
    "jsonl": "application/jsonl",
    "csv": "text/csv",
    "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    "parquet": "application/vnd.apache.parquet",
}
_LONGEST_TEXT = 4000
_SEARCH_SECONDS = 0.4
_JOBS_A_READ = 100


class RowPage(BaseModel):
    rows: list[ResultRow]
    """An answer is text here, and a long one is cut short. A caller who may not read the batch gets only the causes."""
    goes_on_at: int | None
    """The `before` of the next page, if there may be one."""


class RowRequest(BaseModel):
    prompt: str
    input: dict[str, str] | None
    """Its cells, if the batch was made from a table."""


@router.get("/{batch}/rows", response_model=RowPage)
def list_rows(
    request: Request,
    principal: Authorized,
    batch: str,
    failed: bool = False,
    cause: Annotated[str | None, Query(max_length=200)] = None,
    before: Annotated[int | None, Query(ge=0, le=2**53)] = None,
    limit: Annotated[int, Query(ge=1, le=200)] = 20,
) -> Response:
    """List the rows that have been answered, latest first, or with `failed` or `cause` those that have failed."""
    state = state_of(request)
    found, is_of_failures = _with_results(state, principal, batch), failed or cause is not None
    page, stop_at = RowPage(rows=[], goes_on_at=None), time.monotonic() + _SEARCH_SECONDS
    with as_api_errors():
        for at, line in _latest(state, found, before, only_failed=is_of_failures):
            row = result_row(json.loads(line)) if line else None
            if row and bool(row.cause) == is_of_failures and cause in (None, row.cause):
                page.rows.append(_shown(row, principal, found))
            if len(page.rows) == limit or time.monotonic() > stop_at:
                page.goes_on_at = at or None
                break
    return respond(page)


@router.get("/{batch}/rows/{row}", response_model=RowRequest)
async def show_row(request: Request, principal: Authorized, batch: str, row: int) -> Response:
    """Show what one row of a batch of the gateway's has asked. Rows are counted from 0."""
    state = state_of(request)
    stored = await _input_of(state, await asyncio.to_thread(_readable, state, principal, batch))
    if not (stored and 0 <= row < 10**9 and (asked := await state.tables.request_at(principal.tenant, stored, row))):
        raise not_found("row", str(row))
    return respond(asked)


@router.get("/{batch}/recipe", response_model=Recipe)
async def show_recipe(request: Request, principal: Authorized, batch: str) -> Response:
    """Give the template and the options with which a batch was made from a table."""
    state = state_of(request)
    stored = await _input_of(state, await asyncio.to_thread(_readable, state, principal, batch))
    return respond((stored and stored.recipe) or Recipe())


@router.get(
    "/{batch}/results", response_class=Response, responses={200: {"content": {each: {} for each in _TYPES.values()}}}
)
async def download_results(
    request: Request,
    principal: Authorized,
    batch: str,
    failed: bool = False,
    kind: Annotated[Literal["jsonl", "csv", "xlsx", "parquet"], Query(alias="format")] = "jsonl",
    only_input: Annotated[bool, Query(description="Of a table, only the ids and the input's columns.")] = False,
) -> Response:
    """Return the results so far, or with `failed` those of the failed rows, as `forebay batch download` does."""
    state = state_of(request)
    found = await asyncio.to_thread(_readable, state, principal, batch)
    if kind != "jsonl" or only_input:
        stored = await _input_of(state, found)
        asked = {"only_failed": failed, "only_input": only_input, "hides_servers": not principal.is_operator}
        file = request.scope["cleanup"].enter_context(await state.tables.export(found, stored, f".{kind}", **asked))
        return StreamingResponse(iter(partial(file.read, PART_BYTES), b""), media_type=_TYPES[kind])
    client = state.blocking_client
    if found.feeder:
        pieces = stored_results(
            client, found.id, partial(read_for_download, state.store), [ERROR] if failed else [OUTPUT, ERROR]
        )
    else:
        lines = job_results(
            client, found.id, only_failed=failed, reword=str if principal.is_operator else without_addresses
        )
        pieces = map(b"".join, in_batches(lines, len, PART_BYTES))
    with as_api_errors():
        # Read before the status goes out, which can then say that the store is away.
        first = await asyncio.to_thread(next, pieces, b"")
    return StreamingResponse(chain([first], pieces), media_type=_TYPES[kind])


def _with_results(state: GatewayState, principal: Principal, id_or_name: str) -> BatchRecord:
    found = find_own(state, principal, id_or_name)
    # What a command has handed over is stored as it came, with the servers' addresses in its errors.
    if found.feeder == "command" or (found.fact("source") in ("run", "extract") and not principal.is_operator):
        raise ApiError(
            409, "results_elsewhere", f"The results go to the output of its `forebay {found.fact('source')}`"
        )
    return found


def _readable(state: GatewayState, principal: Principal, id_or_name: str) -> BatchRecord:
    found = _with_results(state, principal, id_or_name)
    if not principal.may_read(found.tenant):
        raise ApiError(403, "private", "Prompts and answers are for their own tenant's key, and not for the operator's")
    return found


async def _input_of(state: GatewayState, batch: BatchRecord) -> StoredInput | None:
    """Return the file of a batch of the gateway's, if its tenant still has it."""
    item = await records.read(batch.tenant, batch.id).send(state.client) if batch.feeder else None
    if not item or item.is_handed:
        return None
    facts: dict[str, Any] = json.loads(item.fields.get("input_facts", "{}"))
    file_id, size = item.request.input_file_id, int(item.fields["input_bytes"])
    return StoredInput(id=file_id, size=size, charset=facts.get("charset"), recipe=facts.get("recipe"))


def _latest(
    state: GatewayState, batch: BatchRecord, before: int | None, *, only_failed: bool
) -> Iterator[tuple[int, bytes]]:
    """Yield lines of results, each with the place from which to go on after it. An empty one only marks a place."""
    client = state.blocking_client
    if batch.feeder:
        yield from latest_results(
            client, batch.id, partial(read_for_download, state.store), ERROR if only_failed else OUTPUT, before
        )
        return
    # Its jobs start in order, so none after these has ended.
    end = min(batch["total"] - batch["queued"] if before is None else before, batch["total"])
    while end > 0:
        rows = range(max(end - _JOBS_A_READ, 0), end)
        for line in reversed(list(job_results(client, batch.id, only_failed=only_failed, rows=rows))):
            yield json.loads(line)["row"], line
        yield (end := rows.start), b""


def _shown(row: ResultRow, principal: Principal, batch: BatchRecord) -> ResultRow:
    if not principal.may_read(batch.tenant):
        return row.model_copy(update={"answer": None, "message": None})
    answer = None if row.cause else as_text(row.answer)
    message = row.message and (row.message if principal.is_operator else without_addresses(row.message))
    cut = {"answer": answer, "message": message}
    return row.model_copy(
        update={name: text and text[:_LONGEST_TEXT] + "…" * (len(text) > _LONGEST_TEXT) for name, text in cut.items()}
    )
