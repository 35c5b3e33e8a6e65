"""One pass of the operator, and the loop of them."""

import asyncio
import json
import logging
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial

from forebay.errors import ForebayError
from forebay.fleet.hub import dispatch, finalizers, metering
from forebay.fleet.hub.decide import Decision, decide
from forebay.fleet.hub.identity import requester_of
from forebay.fleet.hub.keys import Keys
from forebay.fleet.hub.ledger import Ledger, commit, read_ledger
from forebay.fleet.hub.metering import BillingSender
from forebay.fleet.hub.metrics import FleetMetrics
from forebay.fleet.hub.policy import Policy
from forebay.fleet.hub.redis_sync import RedisSync
from forebay.fleet.hub.snapshot import Liveness, Snapshot, read_snapshot
from forebay.fleet.hub.status.resources import Statuses
from forebay.fleet.hub.status.writer import write_statuses
from forebay.fleet.kube import Kube, KubeUnreachable
from forebay.fleet.resources.endpoint import LOGS_ANNOTATION
from forebay.queue.connection import REDIS_ERRORS, translate
from forebay.settings import Settings

logger = logging.getLogger(__name__)

_LOGS_SECONDS = 60
_LEAST_GAP_SECONDS = 0.1


class Reconciler:
    def __init__(self, kube: Kube, keys: Keys, settings: Settings) -> None:
        self._kube = kube
        self._keys = keys
        self._settings = settings
        self._redis_sync = RedisSync(settings)
        self._liveness = Liveness(settings.fleet.lost_seconds)
        self._policy = Policy({})
        url, secret = settings.fleet.billing_url, settings.fleet.billing_secret
        self._billing_sender = BillingSender(url, secret) if url and secret else None
        self._asks_for_logs: dict[tuple[str, str], float] = {}
        self.metrics = FleetMetrics()
        self.is_wanted = asyncio.Event()
        """Setting this brings the next pass forward."""

    async def run(self) -> None:
        last_problem = ""
        try:
            while True:
                self.is_wanted.clear()
                try:
                    await self._make_one()
                    last_problem = ""
                except ForebayError as error:
                    if isinstance(error, KubeUnreachable):
                        self._liveness.start_again()
                    if str(error) != last_problem:
                        logger.warning("A pass was cut short, and is tried again: %s", error)
                    last_problem = str(error)
                await asyncio.sleep(_LEAST_GAP_SECONDS)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.is_wanted.wait(), self._settings.fleet.interval_seconds)
        finally:
            await self._redis_sync.close()

    async def _make_one(self) -> None:
        # In this order: what is read later may be newer than the ledger, and must never be older.
        stored = await read_ledger(self._kube)
        sent, snapshot = await asyncio.gather(dispatch.read_sent(self._kube), read_snapshot(self._kube, stored.ledger))
        now = datetime.now(UTC)
        # In a thread, so that the webhook answers during a long plan.
        decision = await asyncio.to_thread(self._decide, snapshot, self._less_delivered(stored.ledger), now)
        ledger = decision.ledger
        await finalizers.hold(self._kube, snapshot, ledger)
        await commit(self._kube, stored, ledger)
        await finalizers.release(self._kube, snapshot, ledger)

        if self._billing_sender:
            self._billing_sender.carry(ledger.letters)
        logs = self._wanted_logs(snapshot)
        await dispatch.send(
            self._kube, sent, dispatch.orders_for(snapshot, ledger, self._keys, self._redis_sync.backlog, logs)
        )
        statuses = Statuses(snapshot, decision, now, logs)
        try:
            await self._redis_sync.exchange(ledger, dispatch.listing(snapshot, ledger, self._keys))
        except REDIS_ERRORS as error:
            raise translate(self._settings.shared_redis_url, error) from None
        finally:
            await write_statuses(self._kube, statuses)
            self.metrics.update(statuses, self._redis_sync.backlog.jobs, is_policy_valid=not self._policy.problem)

    def _less_delivered(self, ledger: Ledger) -> Ledger:
        owed = [
            each for each in ledger.letters if not (self._billing_sender and self._billing_sender.has_delivered(each))
        ]
        return ledger.model_copy(update={"letters": owed})

    def _decide(self, snapshot: Snapshot, ledger: Ledger, now: datetime) -> Decision:
        fleet = self._settings.fleet
        if snapshot.policies != self._policy.texts:
            self._policy = Policy(snapshot.policies)
            if self._policy.problem:
                logger.error("Nothing new is admitted until the policy is mended: %s", self._policy.problem)
        ledger = metering.meter(snapshot, ledger, now, is_billed=self._billing_sender is not None)
        if self._billing_sender:
            ledger = metering.write_billing_events(snapshot, ledger, now, timedelta(seconds=fleet.billing_seconds))
        ledger = ledger.model_copy(
            update={"lost": self._liveness.lost(snapshot.clusters, ledger.lost, time.monotonic())}
        )
        decision = decide(
            snapshot,
            ledger,
            self._policy,
            partial(requester_of, keys=self._keys),
            now,
            fleet.unscheduled_seconds,
            self._liveness.doubtful,
        )
        # Before the commit, so that no decision takes effect without its line.
        for question, answer in self._policy.turn_page().items():
            verdict = {"decision": "allow" if answer.regions else "deny", "allowed_regions": answer.regions}
            # Arguments can hold a key.
            facts = {name: value for name, value in question._asdict().items() if name != "args"}
            print(json.dumps({"time": now.isoformat()} | verdict | {"rules": answer.rules} | facts), flush=True)
        return decision

    def _wanted_logs(self, snapshot: Snapshot) -> set[str]:
        """Return the endpoints whose logs are wanted. Each new value of the annotation counts for a while, by our
        clock."""
        now = time.monotonic()
        asks = [
            (each.key, value)
            for each in snapshot.endpoints
            if (value := each.metadata.annotations.get(LOGS_ANNOTATION))
        ]
        self._asks_for_logs = {ask: self._asks_for_logs.get(ask, now) for ask in asks}
        return {key for (key, _), since in self._asks_for_logs.items() if now - since < _LOGS_SECONDS}
