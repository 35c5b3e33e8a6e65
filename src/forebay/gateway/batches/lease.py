"""A gateway's lease on a batch. It fences the batch's writes, and has the latest state of the batch's record."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from forebay.gateway.auth import Principal
from forebay.gateway.files.records import BatchState, Fence, Item
from forebay.gateway.isolation import TrustLevel
from forebay.queue.connection import Redis
from forebay.queue.outages import wait_for_redis_blocking
from forebay.queue.scripts import ScriptCall
from forebay.settings import Settings

T = TypeVar("T")


class Fenced(Exception):
    """Another gateway has the batch now, or it has ended."""


class BatchLease:
    """The owner's loop renews it, and the threads that read and write for the batch may look at it."""

    def __init__(
        self, batch: Item, state: BatchState, terms: dict[str, Any], settings: Settings, client: Redis
    ) -> None:
        self.batch = batch
        """The batch as it was when it was taken."""
        self.fence = Fence(batch.id, batch.fields["owner"])
        self.settings = settings
        self.client = client
        self.state = state
        self.is_lost = False
        self.on_renewal: Callable[[], None] = lambda: None
        self.principal = self._principal_with(terms)
        self._has_news = asyncio.Event()

    def _principal_with(self, terms: dict[str, Any]) -> Principal:
        self._terms = terms
        # A batch of format 1 names no sender, and its rows go to the server as they were accepted.
        sender, tenant = TrustLevel(self.batch.fields.get("sender", TrustLevel.KEYLESS)), self.batch.tenant
        return Principal(tenant, self.settings.limits_of(tenant, terms), 0, sender)

    def renew(self, state: BatchState | None, terms: dict[str, Any]) -> None:
        """Take in the batch's latest state, which is None if the lease is lost."""
        self.state, self.is_lost = state or self.state, state is None
        if state and terms != self._terms:
            self.principal = self._principal_with(terms)
        self._has_news.set()
        self.on_renewal()

    def check(self) -> None:
        if self.is_lost:
            raise Fenced

    async def until(self, condition: Callable[[BatchState], object]) -> None:
        while not (self.is_lost or condition(self.state)):
            self._has_news.clear()
            await self._has_news.wait()
        self.check()

    def run(self, call: ScriptCall[T | None]) -> T:
        """Run a script, waiting out any outage of Redis. It raises Fenced for None, which a stale owner gets."""

        def attempt() -> T | None:
            self.check()
            return call.run(self.client)

        if (reply := wait_for_redis_blocking(attempt)) is None:
            raise Fenced
        return reply
