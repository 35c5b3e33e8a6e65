"""Readings of the whole queue that all of a gateway's callers share, so that more consoles cost Redis no more."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Generic, NamedTuple, TypeVar, get_args

from forebay.errors import ScriptFailed
from forebay.queue.admin.dead_letters import LetterIndex
from forebay.queue.admin.history import Span, note_history, read_history
from forebay.queue.admin.status import read_status
from forebay.queue.admin.status_models import Status
from forebay.queue.admin.tenants import read_tenants
from forebay.queue.admin.usage import TokenUsage, read_usage, today
from forebay.queue.batches.failures import failed_count
from forebay.queue.batches.forecasts import Forecast
from forebay.queue.batches.records import all_batches
from forebay.queue.connection import REDIS_ERRORS, Redis

T = TypeVar("T")

USAGE_DAYS = 31
_WATCH_SECONDS = 3
_MOST_BUSY = 0.05
"""A reading is kept for so long that making it takes at most this share of the time."""
_MOST_STRETCH = 4
"""But it is never kept for more than this many times as long as usual."""


class Shared(Generic[T]):
    """A reading that is made again once it is old. Any thread may call it."""

    def __init__(self, read: Callable[[], T], seconds: float) -> None:
        self._read, self._seconds = read, seconds
        self._lock = threading.Lock()
        self._latest: tuple[T, float, int] | None = None
        self._changes = 0

    def __call__(self) -> T:
        with self._lock:
            started, changes = time.monotonic(), self._changes
            if not (self._latest and started < self._latest[1] and changes == self._latest[2]):
                value = self._read()
                kept = max(self._seconds, min((time.monotonic() - started) / _MOST_BUSY, _MOST_STRETCH * self._seconds))
                self._latest = value, time.monotonic() + kept, changes
            return self._latest[0]

    def forget(self) -> None:
        self._changes += 1


class Snapshot(NamedTuple):
    status: Status
    starts: dict[str, float]
    """When each problem began, by its key."""


class FailedBatch(NamedTuple):
    tenant: str
    rows: int
    ended_at: float | None
    is_seen_to: bool
    """Whether it was cancelled, or its failed rows have gone into another batch."""


class Standstill(NamedTuple):
    cause: str
    tenant: str
    name: str
    """That of the batch, or of the tenant if the cause is its own."""
    since: float | None = None


class Readings:
    def __init__(self, client: Redis) -> None:
        self._client = client
        self.snapshot = Shared(self._snapshot, 1)
        self.letters = Shared(partial(LetterIndex().read, client), 1)
        self.failed_batches = Shared(self._failed_batches, 2)
        self.standstills = Shared(lambda: list(self._standstills()), 3)
        self.usage = Shared(self._usage, 4)
        self.history = {span: Shared(partial(read_history, client, span), 4) for span in get_args(Span)}

    def forget(self) -> None:
        """Have the next readings show what an action has just changed."""
        for reading in (self.snapshot, self.letters, self.failed_batches, self.standstills):
            reading.forget()

    async def keep_watch(self) -> None:
        """Note the history and the start of each problem, also while nobody has the console open."""
        while True:
            with suppress(*REDIS_ERRORS, ScriptFailed):
                await asyncio.to_thread(self.snapshot)
            await asyncio.sleep(_WATCH_SECONDS)

    def _snapshot(self) -> Snapshot:
        status = read_status(self._client)
        return Snapshot(status, note_history(self._client, status))

    def _failed_batches(self) -> list[FailedBatch]:
        return [
            FailedBatch(
                batch.tenant,
                failed_count(batch),
                batch.time("ended_at"),
                batch.stop == "cancelled" or bool(batch.mended_by),
            )
            for batch in all_batches(self._client, only_failed=True)
        ]

    def _standstills(self) -> Iterator[Standstill]:
        status = self.snapshot().status
        for name in (name for name, backlog in status.backlogs.items() if backlog.held):
            if (tenant := read_tenants(name).run(self._client)[0]).is_paused:
                yield Standstill(
                    "tenant_paused", name, name, tenant.paused_at.timestamp() if tenant.paused_at else None
                )
        for batch in all_batches(self._client, only_open=True):
            if batch.stop or "paused" in batch or batch.is_tenant_paused:
                continue
            if "is_over_budget" in batch:
                yield Standstill("is_over_budget", batch.tenant, batch.tenant)
            elif "is_unfed" in batch:
                yield Standstill("is_unfed", batch.tenant, batch.fact("name"))
            elif (forecast := Forecast.of(batch)) and forecast.is_stalled and batch.undone:
                yield Standstill("is_quiet", batch.tenant, batch.fact("name"), batch.now - forecast.quiet_seconds)

    def _usage(self) -> list[TokenUsage]:
        last = today(self._client)
        return list(read_usage(self._client, last - timedelta(USAGE_DAYS - 1), last))
