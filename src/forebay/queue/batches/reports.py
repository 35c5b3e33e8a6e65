"""Describes a batch to a person: its state, its counts, its cost, and when it will end or why it stands still."""

from collections import Counter
from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel

from forebay.humanize import duration
from forebay.queue.admin.status import read_brief_status
from forebay.queue.admin.status_models import Status
from forebay.queue.batches.failures import Failures, failed_count, failures_of
from forebay.queue.batches.forecasts import Forecast
from forebay.queue.batches.records import BatchRecord, all_batches
from forebay.queue.connection import Redis
from forebay.queue.records import DEFAULT_QUEUE
from forebay.settings import Settings

State = Literal["validating", "running", "paused", "held", "stopping", "completed", "cancelled", "expired", "failed"]

OPEN_STATES = ("validating", "running", "paused", "held", "stopping")

_STALE_SECONDS = 60
_TOKENS = ("input_tokens", "output_tokens", "cached_tokens")


class BatchReport(BaseModel):
    id: str
    name: str
    tenant: str
    lane: str
    source: str
    """What made it: `run`, `extract`, `gateway` or `delay_many`."""
    state: State
    total: int
    completed: int
    failed: int
    waiting: int
    """Every row that is not done yet, so that this, `completed` and `failed` add up to `total`."""
    running: int
    """Those of the waiting rows that a worker has."""
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    """Those of the input tokens that the servers say came from their caches."""
    requests_saved: int
    """The rows that took no request of their own, as twins, in packs or from `--cache`."""
    cost: float | None
    """This is None if some of its tokens have no price."""
    created_at: datetime
    deadline: datetime | None
    ended_at: datetime | None
    forecast: str | None
    """The time left in words, or why the batch stands still."""
    seconds_left: float | None
    is_stalled: bool
    is_ahead: bool
    """Whether it goes ahead of its tenant's other work, to meet its deadline."""
    is_late: bool
    """Whether it has missed its deadline, or will."""
    mends: str | None = None
    """The batch whose failed rows it runs with another prompt."""
    mended_by: list[str] = []


class BatchDetails(BatchReport):
    failures: list[Failures]
    results_in: str | None
    """The machine and the file, for the batch of a command."""


class BatchCounts(BaseModel):
    states: dict[str, int]
    stalled: int
    late: int


def report_of(batch: BatchRecord, status: Status, settings: Settings) -> BatchReport:
    state, forecast = _state_of(batch), Forecast.of(batch)
    stall = _stall_of(batch, forecast, status) if state in ("running", "validating") else None
    is_fresh = forecast and batch.now - forecast.at < _STALE_SECONDS
    seconds_left = forecast.seconds_left if forecast and is_fresh and state == "running" and not stall else None
    failed = failed_count(batch)
    return BatchReport.model_validate(
        {name: batch.fact(name) for name in ("name", "tenant", "source")}
        | {name: batch[name] for name in ("total", "completed")}
        | {name: sum(getattr(each, name) for each in batch.tokens) for name in _TOKENS}
        | {name: _moment(batch.time(name)) for name in ("created_at", "deadline", "ended_at")}
        | {
            "id": batch.id,
            "lane": batch.fields["lane"],
            "state": state,
            "failed": failed,
            "requests_saved": batch["saved"],
            "waiting": 0 if batch.has_ended else batch.undone,
            "running": batch.running,
            "cost": settings.total_cost(batch.tokens),
            "forecast": f"stalled: {stall}" if stall else hold_of(batch) or _time_left(state, seconds_left),
            "seconds_left": seconds_left,
            "is_stalled": bool(stall),
            "is_ahead": "due" in batch and state == "running",
            "is_late": is_late(batch),
            "mends": batch.fields.get("mends"),
            "mended_by": batch.mended_by,
        }
    )


def details_of(client: Redis, batch: BatchRecord, settings: Settings) -> BatchDetails:
    report = report_of(batch, read_brief_status(client), settings)
    results_in = f"{batch.fact('host')}:{batch.fact('path')}" if batch.feeder == "command" else None
    return BatchDetails(**dict(report), failures=failures_of(client, batch), results_in=results_in)


def count_open(client: Redis) -> BatchCounts:
    batches, settings = list(all_batches(client, only_open=True)), Settings()
    status = read_brief_status(client) if batches else None
    reports = [report_of(batch, status, settings) for batch in batches if status]
    return BatchCounts(
        states=Counter(report.state for report in reports),
        stalled=sum(report.is_stalled for report in reports),
        late=sum(report.is_late for report in reports),
    )


def hold_of(batch: BatchRecord) -> str | None:
    """Say what holds an open batch, and what ends that."""
    if batch.has_ended or batch.stop:
        return None
    if "paused" in batch:
        return "paused, until `forebay batch resume`"
    if batch.is_tenant_paused:
        return "its tenant is paused, until `forebay tenant resume`"
    if "is_over_budget" in batch:
        return "its tenant's token budget is spent, until that is raised or the month ends"
    if "is_unfed" in batch:
        return f"its `forebay {batch.fact('source')}` has stopped, and the same command resumes it"
    return None


def _state_of(batch: BatchRecord) -> str:
    if batch.has_ended:
        return batch.stop or "completed"
    if batch.stop:
        return "stopping"
    if "paused" in batch or batch.is_tenant_paused:
        return "paused"
    if "is_held" in batch:
        return "held"
    return "validating" if batch.feeder == "gateway" and not batch["total"] else "running"


def _time_left(state: str, seconds: float | None) -> str | None:
    if state != "running":
        return None
    return "no rate is measured yet" if seconds is None else f"about {duration(max(seconds, 1))} left"


def is_late(batch: BatchRecord) -> bool:
    """Return whether the deadline will be missed. For one that stands still, that is if it went on now as before."""
    deadline, ended_at, forecast = batch.time("deadline"), batch.time("ended_at"), Forecast.of(batch)
    if deadline is None or "was_in_time" in batch or batch.stop in ("cancelled", "failed"):
        return False
    return (ended_at or batch.now + ((forecast and forecast.seconds_left) or 0)) > deadline


def _stall_of(batch: BatchRecord, forecast: Forecast | None, status: Status) -> str | None:
    """Return why nothing moves. A cause that is certain is given at once, and silence only once it has lasted."""
    if batch.feeder == "gateway" and not batch["jobs"] and not any(each.is_alive for each in status.gateways):
        return "no gateway is running to feed it"
    if not batch.undone:
        return None
    queue, need = batch.queue_and_need or (DEFAULT_QUEUE, None)
    if not (workers := [worker for worker in status.workers if worker.is_heard and queue in worker.queues]):
        return f"no worker serves the queue {queue}"
    if any(each.is_paused for each in status.queues if each.name == queue):
        return f"the queue {queue} is paused, until `forebay resume`"
    rules = [worker.rules.get(need.encode()) for worker in workers] if need and not need.is_task else []
    is_unserved = not batch.running and False in rules and not any(rules)
    if need and not need.is_task and (is_unserved or not status.can_answer(need.name)):
        return f"no server is ready for {f'the model {need.name}' if need.name else 'the default model'}"
    if forecast and forecast.is_stalled:
        return f"no row has ended for {duration(forecast.quiet_seconds)}, {_cause_of_silence(batch, status)}"
    return None


def _cause_of_silence(batch: BatchRecord, status: Status) -> str:
    if status.servers and not any(server.ready_for for server in status.servers):
        return "since no server is ready"
    if batch.running:
        return "and those that have started wait for a server's answer"
    if status.memory and status.memory.is_holding_jobs:
        return "since Redis is near its maxmemory"
    if batch["delayed"] and not batch["queued"]:
        return "since its rows wait for a retry or for their time"
    if not batch["jobs"]:
        return "since its feeder has no row in the queue"
    return "since other work goes first, or keeps the servers full"


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(int(seconds), UTC)
