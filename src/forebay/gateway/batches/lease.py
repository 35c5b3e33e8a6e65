"""A gateway's lease on a batch. It fences the batch's writes, and tells its thread when to stop."""

import time
from typing import TypeVar

from forebay.gateway.auth import Principal
from forebay.gateway.files.records import Fence, HeldBatch, Item
from forebay.gateway.isolation import TrustLevel
from forebay.queue.connection import Redis
from forebay.queue.outages import wait_for_redis_blocking
from forebay.queue.scripts import ScriptCall
from forebay.settings import Settings

T = TypeVar("T")

CANCELLED, EXPIRED, OVER_BUDGET = "batch_cancelled", "batch_expired", "insufficient_quota"
STOPS = {
    CANCELLED: "The batch was cancelled before this request had an answer",
    EXPIRED: "The completion window ended before this request had an answer",
    OVER_BUDGET: "The token budget was spent before this request had an answer",
}
"""Why a batch ends early, as the code and message of the rows that are left."""


class Fenced(Exception):
    """Another gateway has the batch now, or it has ended."""


class BatchLease:
    def __init__(self, held: HeldBatch, settings: Settings, client: Redis) -> None:
        self.batch: Item = held.batch
        """The batch as it was when it was taken."""
        self.fence = Fence(held.batch.id, held.batch.fields["owner"])
        self.settings = settings
        self.client = client
        self.stop: str | None = None
        self.is_lost = False
        self.renew(held)

    def renew(self, held: HeldBatch) -> None:
        """Take in the batch's latest state. The thread that renews the leases calls this."""
        tenant, fields = held.batch.tenant, held.batch.fields
        # A batch of format 1 names no sender, and its rows go to the server as they were accepted.
        sender = TrustLevel(fields.get("sender", TrustLevel.KEYLESS))
        self.principal = Principal(tenant, self.settings.limits_of(tenant, held.terms), held.spent_tokens, sender)
        self._expires_at = time.monotonic() + int(fields["expires_at"]) - held.now
        if fields["status"] == "cancelling":
            self.stop = CANCELLED
        elif self.seconds_left <= 0:
            self.stop = EXPIRED
        elif self.principal.is_over_budget:
            self.stop = self.stop or OVER_BUDGET

    @property
    def seconds_left(self) -> float:
        return self._expires_at - time.monotonic()

    def check(self) -> None:
        if self.is_lost:
            raise Fenced

    def run(self, call: ScriptCall[T | None]) -> T:
        """Run a script, waiting out any outage of Redis. It raises Fenced for None, which a stale owner gets."""

        def attempt() -> T | None:
            self.check()
            return call.run(self.client)

        if (reply := wait_for_redis_blocking(attempt)) is None:
            raise Fenced
        return reply
