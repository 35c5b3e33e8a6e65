"""Reads what the status page shows to one caller. Its calls block."""

from itertools import islice
from typing import Any

from pydantic import BaseModel

from forebay.gateway.auth import Principal
from forebay.gateway.errors import without_addresses
from forebay.gateway.files import records
from forebay.queue.admin import demand
from forebay.queue.admin.dead_letters import DeadLetter, latest_dead_letters
from forebay.queue.admin.status import ServerStatus, read_status
from forebay.queue.batches.records import all_batches
from forebay.queue.batches.reports import BatchReport, report_of
from forebay.queue.connection import Redis
from forebay.queue.records import DEFAULT_QUEUE, decode_name
from forebay.queue.scripts import ScriptCall
from forebay.settings import LANES, Settings

_MOST_LINES = 100
_LATEST = 20


class WaitingGroup(BaseModel):
    lane: str
    tenant: str
    waiting: int
    last_job: str | None
    """The newest job, for asking why it waits. It is None if only live or tasks' requests wait."""
    oldest_seconds: float


class BatchProgress(BaseModel):
    id: str
    tenant: str
    status: str
    label: str
    """The batch's name."""
    total: int
    completed: int
    failed: int
    age_seconds: int
    forecast: str | None


class DeadLetterSummary(BaseModel):
    id: str
    tenant: str | None
    age_seconds: int
    error: str
    message: str


class Overview(BaseModel):
    tenant: str | None
    """This is None for the operator."""
    warnings: list[str]
    lanes: dict[str, int]
    lines: list[WaitingGroup]
    step_seconds: float
    tokens_a_second: list[float]
    """The rate in each step, oldest first."""
    spent_tokens: int
    token_budget: int | None
    stored_bytes: int
    batches: list[BatchProgress]
    dead_letters: list[DeadLetterSummary]
    workers: int | None
    servers: list[ServerStatus] | None
    """This and `workers` are for the operator alone."""


def read_overview(client: Redis, principal: Principal, settings: Settings) -> Overview:
    tenant, status = principal.scope, read_status(client)
    call = ScriptCall("overview", {"tenant": records.scope_of(tenant)}, list)
    now, raw_lines, pace, step_ms, stored = call.run(client)
    lines = _lines(raw_lines)
    under_way = islice(all_batches(client, tenant=tenant, only_open=True), _MOST_LINES)
    latest = islice(all_batches(client, tenant=tenant, a_call=_LATEST), _LATEST)
    batches = {batch.id: report_of(batch, status, settings) for batch in (*under_way, *latest)}
    workers = demand.count_jobs(DEFAULT_QUEUE).run(client).workers
    warnings = [] if workers else ["No worker is running, so jobs and batches wait."]
    if principal.budget_warning:
        warnings.append(f"{principal.budget_warning}.{' New work is refused.' * principal.is_over_budget}")
    return Overview(
        tenant=tenant,
        warnings=warnings,
        lanes={lane: sum(line.waiting for line in lines if line.lane == lane) for lane in LANES},
        lines=lines[:_MOST_LINES],
        step_seconds=step_ms / 1000,
        tokens_a_second=[tokens * 1000 / step_ms for tokens in pace],
        spent_tokens=principal.spent_tokens,
        token_budget=principal.limits.token_budget,
        stored_bytes=stored,
        batches=[_progress(batch, now) for batch in batches.values()],
        dead_letters=[_letter(letter, now, principal) for letter in latest_dead_letters(tenant, _LATEST).run(client)],
        workers=workers if principal.is_operator else None,
        servers=status.servers if principal.is_operator else None,
    )


def _lines(rows: list[Any]) -> list[WaitingGroup]:
    """Group what waits by lane and tenant. Redis has a separate list for each queue and model."""
    merged: dict[tuple[bytes, bytes], WaitingGroup] = {}
    for lane, tenant, length, last, waited_ms in rows:
        empty = WaitingGroup(lane=lane.decode(), tenant=decode_name(tenant), waiting=0, last_job=None, oldest_seconds=0)
        line = merged.setdefault((lane, tenant), empty)
        line.waiting += length
        if last and waited_ms >= 1000 * line.oldest_seconds:
            line.last_job, line.oldest_seconds = last.decode(), waited_ms / 1000
    return sorted(merged.values(), key=lambda line: (LANES.index(line.lane), -line.waiting))


def _progress(batch: BatchReport, now: int) -> BatchProgress:
    age = now - int(batch.created_at.timestamp())
    return BatchProgress.model_validate(dict(batch) | {"status": batch.state, "label": batch.name, "age_seconds": age})


def _letter(letter: DeadLetter, now: int, principal: Principal) -> DeadLetterSummary:
    # The server's own message is left out, since it may quote the prompt.
    message = letter.cause.message if principal.is_operator else without_addresses(letter.cause.message)
    age = max(now - int(letter.failed_at.timestamp()), 0)
    return DeadLetterSummary(
        id=letter.id, tenant=letter.tenant, age_seconds=age, error=letter.cause.type, message=message[:300]
    )
