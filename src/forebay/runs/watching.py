"""Puts a batch's report into words, and follows a batch until it ends."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import TYPE_CHECKING

from forebay.errors import QueueError
from forebay.humanize import counted
from forebay.terminal import note, table

if TYPE_CHECKING:
    from forebay.queue.batches.reports import BatchDetails, BatchReport
    from forebay.queue.connection import Redis
    from forebay.settings import Settings

_POLL_SECONDS = 0.25
_SHOW_SECONDS, _LOG_SECONDS = 1, 10


def batch_table(batches: "Iterable[BatchReport]") -> str:
    header = ("ID", "NAME", "TENANT", "LANE", "STATE", "TOTAL", "COMPLETED", "FAILED", "WAITING", "COST", "FORECAST")
    rows = (
        (b.id, b.name, b.tenant, b.lane, b.state, b.total, b.completed, b.failed, b.waiting, _cost(b), _forecast(b))
        for b in batches
    )
    return table(header, rows)


def progress_line(batch: "BatchReport") -> str:
    failed = f", {batch.failed:,} failed{' or left' * (batch.state in ('cancelled', 'expired'))}" * bool(batch.failed)
    counts = f"{batch.completed:,} of {batch.total:,} rows answered{failed}"
    return "  ".join(filter(None, [batch.name, batch.state, counts, _forecast(batch)]))


def details_in_words(batch: "BatchDetails") -> Iterator[str]:
    waiting = f"{batch.waiting:,} waiting" + f", of which {batch.running:,} run" * bool(batch.running)
    facts = {
        "id": batch.id,
        "name": batch.name,
        "source": batch.source,
        "tenant": batch.tenant,
        "lane": batch.lane,
        "state": batch.state,
        "rows": f"{batch.total:,}: {batch.completed:,} completed, {batch.failed:,} failed, {waiting}",
        "tokens": f"{batch.input_tokens:,} in, {batch.output_tokens:,} out",
        "cached": batch.cached_tokens and f"{batch.cached_tokens / batch.input_tokens:.0%} of the input tokens",
        "saved": batch.requests_saved and counted(batch.requests_saved, "request"),
        "cost": _cost(batch) or "unknown, since no price is set",
        "created": _local(batch.created_at),
        "deadline": _local(batch.deadline),
        "ended": _local(batch.ended_at),
        "forecast": _forecast(batch),
        "results": batch.results_in,
    }
    yield from (f"{name + ':':<10}{value}" for name, value in facts.items() if value)
    for failures in batch.failures:
        yield f"\n{failures.cause}: {counted(failures.count, 'row')}"
        yield from (f"  {row.id}: {' '.join(row.message.split())}".rstrip(": ") for row in failures.rows)


def follow(
    client: "Redis", batch_id: str, settings: "Settings", show: "Callable[[BatchReport], None]"
) -> "BatchReport":
    """Show the batch now and then, and at each change of its state, until it ends. It waits out an outage of Redis."""
    from forebay.queue.admin.status import read_brief_status
    from forebay.queue.batches.records import read_batch
    from forebay.queue.batches.reports import report_of
    from forebay.queue.connection import REDIS_ERRORS

    shown: tuple[object, ...] = ()
    show_at, every = 0.0, _SHOW_SECONDS if sys.stdout.isatty() else _LOG_SECONDS
    while True:
        try:
            batch, status = read_batch(client, batch_id), read_brief_status(client)
        except REDIS_ERRORS as error:
            if shown != ("away",):
                note(f"Redis does not answer, and is tried again: {error}")
            shown = ("away",)
        else:
            if batch is None:
                raise QueueError(f"The batch {batch_id} is no longer known to this Redis")
            report = report_of(batch, status, settings)
            if (news := (report.state, report.is_stalled, report.is_late)) != shown or time.monotonic() >= show_at:
                shown, show_at = news, time.monotonic() + every
                show(report)
            if report.ended_at:
                return report
        time.sleep(_POLL_SECONDS)


def _forecast(batch: "BatchReport") -> str:
    lateness = "it missed its deadline" if batch.ended_at else "LATE for its deadline"
    ahead = "it goes ahead for its deadline" * batch.is_ahead
    return "; ".join(filter(None, [batch.forecast, lateness if batch.is_late else ahead]))


def _cost(batch: "BatchReport") -> str | None:
    return None if batch.cost is None else f"{batch.cost:,.4f}"


def _local(moment: datetime | None) -> str | None:
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S %Z") if moment else None
