"""Serves the routes that show and control batches of every kind: a tenant's own, and to the operator all.

The handlers are plain functions, which FastAPI runs on threads, since their calls block.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from forebay.batch.remote_store import ContentGone
from forebay.batch.retries import retry_batch
from forebay.errors import ConfigurationError, InputError
from forebay.gateway.auth import Principal
from forebay.gateway.bodies import report
from forebay.gateway.dependencies import Authorized, Name, json_body, small_body, state_of
from forebay.gateway.errors import ApiError, invalid_value, not_found, results_gone, without_addresses
from forebay.gateway.state import GatewayState
from forebay.queue.admin.status import read_brief_status
from forebay.queue.batches import controls
from forebay.queue.batches.records import BatchRecord, all_batches, find_batch, read_batch
from forebay.queue.batches.reports import BatchDetails, BatchReport, details_of, report_of
from forebay.settings.values import Lane

router = APIRouter(prefix="/batches", tags=["Batch controls"])

_SEARCHED_A_CALL = 100


class BatchReports(BaseModel):
    batches: list[BatchReport]
    has_more: bool


class BatchChanges(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    lane: Lane | None = None
    deadline: str | None = Field(default=None, max_length=80, description="Such as 8h, or a time in ISO 8601.")


@router.get("", response_model=BatchReports)
def list_all_batches(
    request: Request,
    principal: Authorized,
    after: Annotated[str, Query(pattern=r"^(batch_[0-9a-f]{28})?$")] = "",
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    only_open: Annotated[bool, Query(alias="open")] = False,
    only_failed: Annotated[bool, Query(alias="failed", description="Those with failed rows, or that failed.")] = False,
    tenant: Name | None = None,
    search: Annotated[str, Query(max_length=256, description="A part of a name or an id.")] = "",
) -> Response:
    """List batches, newest first."""
    state = state_of(request)
    client = state.blocking_client
    wanted: dict[str, Any] = {"only_open": only_open, "only_failed": only_failed, "search": search, "after": after}
    a_call = max(limit + 1, _SEARCHED_A_CALL * bool(only_failed or search))
    found = all_batches(client, tenant=principal.scope or tenant, with_report=True, a_call=a_call, **wanted)
    batches, status = list(islice(found, limit + 1)), read_brief_status(client)
    reports = [report_of(batch, status, state.settings) for batch in batches[:limit]]
    return report(BatchReports(batches=reports, has_more=len(batches) > limit))


@router.get("/{batch}", response_model=BatchDetails)
def show_batch(request: Request, principal: Authorized, batch: str) -> Response:
    """Show a batch by its id or its name, with its forecast and its failures by cause."""
    state = state_of(request)
    return _shown(state, principal, find_own(state, principal, batch).id)


@router.patch("/{batch}", response_model=BatchDetails, openapi_extra=json_body(BatchChanges, {"deadline": "8h"}))
async def change_batch(request: Request, principal: Authorized, batch: str) -> Response:
    """Change a batch's lane or its deadline."""
    changes = await small_body(request, principal, BatchChanges)
    if changes.lane is None and changes.deadline is None:
        raise invalid_value(None, "Give 'lane' or 'deadline'. The deadline 'none' removes one")
    if changes.lane:
        principal.check_batch_lane(changes.lane)
    return await asyncio.to_thread(_control, state_of(request), principal, batch, "set", changes)


@router.post("/{batch}/pause", response_model=BatchDetails)
def pause_batch(request: Request, principal: Authorized, batch: str) -> Response:
    """Start no more of a batch's rows. Those that run go on."""
    return _control(state_of(request), principal, batch, "pause", BatchChanges())


@router.post("/{batch}/resume", response_model=BatchDetails)
def resume_batch(request: Request, principal: Authorized, batch: str) -> Response:
    """End a pause. One that the operator has set, only the operator can end."""
    return _control(state_of(request), principal, batch, "resume", BatchChanges())


@router.post("/{batch}/cancel", response_model=BatchDetails)
def stop_batch(request: Request, principal: Authorized, batch: str) -> Response:
    """Cancel a batch. It keeps the answers that it has."""
    return _control(state_of(request), principal, batch, "cancel", BatchChanges())


@router.post("/{batch}/retry", response_model=BatchDetails)
def retry_failed_rows(request: Request, principal: Authorized, batch: str) -> Response:
    """Run the failed rows of a batch again, as part of the same batch."""
    state = state_of(request)
    found = find_own(state, principal, batch)
    if not principal.is_operator:
        principal.check_budget()
    with as_api_errors():
        quota = None if principal.is_operator else principal.limits.max_stored_bytes
        retry_batch(state.blocking_client, found, state.settings, quota)
    state.readings.forget()
    return _shown(state, principal, found.id)


def find_own(state: GatewayState, principal: Principal, id_or_name: str) -> BatchRecord:
    with as_api_errors():
        if batch := find_batch(state.blocking_client, id_or_name, principal.scope):
            return batch
    raise not_found("batch", id_or_name)


def _control(
    state: GatewayState, principal: Principal, id_or_name: str, action: controls.Action, changes: BatchChanges
) -> Response:
    batch = find_own(state, principal, id_or_name)
    with as_api_errors():
        controls.control(state.blocking_client, batch.id, action, **dict(changes), by_operator=principal.is_operator)
    state.readings.forget()
    return _shown(state, principal, batch.id)


def _shown(state: GatewayState, principal: Principal, batch_id: str) -> Response:
    if (batch := read_batch(state.blocking_client, batch_id)) is None:
        raise not_found("batch", batch_id)
    details = details_of(state.blocking_client, batch, state.settings)
    if not principal.is_operator:
        details.results_in = None
    for row in (row for failures in details.failures for row in failures.rows):
        # A message may quote the prompt, or the file.
        if not principal.may_read(batch.tenant):
            row.message = ""
        elif not principal.is_operator:
            row.message = without_addresses(row.message)
    return report(details)


@contextmanager
def as_api_errors() -> Iterator[None]:
    try:
        yield
    except controls.Refused as error:
        raise ApiError(409, "batch_not_controllable", str(error)) from None
    except ContentGone:
        raise results_gone() from None
    except ConfigurationError as error:
        raise invalid_value("deadline", str(error)) from None
    except InputError as error:
        raise ApiError(409, "ambiguous_name", str(error)) from None
