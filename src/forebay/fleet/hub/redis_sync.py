"""Publishes servers and GPU usage to the workers' Redis, and reads the backlog from it."""

import time
from collections import Counter
from typing import NamedTuple

from forebay.fleet.hub.ledger import Charge, Ledger
from forebay.protocol.routes import ROUTES
from forebay.queue import directory, stock
from forebay.queue.admin.usage import GpuUsage, write_gpu_usage
from forebay.queue.connection import connect_async
from forebay.settings import Settings

_REWRITE_SECONDS = 300
"""All usage is written again this often, since Redis may have lost it and the ledger still has two months."""


class Backlog(NamedTuple):
    jobs: dict[str, int]
    """For each endpoint, the jobs that wait for its model."""
    minute: int


class RedisSync:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._client = connect_async(settings.shared_redis_url)
        self._written: set[Charge] = set()
        self._rewrite_at = 0.0
        self.backlog = Backlog({}, 0)

    async def exchange(self, ledger: Ledger, listing: directory.Listing) -> None:
        models = Counter(entry.spec.model.name for entry in ledger.entries.values())
        await directory.publish(self._client, listing, models)
        if time.monotonic() >= self._rewrite_at:
            self._written, self._rewrite_at = set(), time.monotonic() + _REWRITE_SECONDS
        fresh = [charge for charge in ledger.days if charge not in self._written]
        await write_gpu_usage(self._client, (GpuUsage(day, *account, *amounts) for day, account, *amounts in fresh))
        self._written = set(ledger.days)

        unnamed = self._settings.model or (next(iter(models)) if len(models) == 1 else "")
        waiting: Counter[str] = Counter()
        levels = await stock.read_levels([], self._settings.admission).send(self._client)
        for subject, count in levels.depths.items():
            if subject.kind in (*ROUTES, "permit"):
                waiting[self._settings.target_of(subject.name or unnamed)] += count
        jobs = {
            key: -(-waiting[entry.spec.model.name] // models[entry.spec.model.name])
            for key, entry in ledger.entries.items()
        }
        self.backlog = Backlog(jobs, int(time.time() // 60))

    async def close(self) -> None:
        await self._client.aclose()
