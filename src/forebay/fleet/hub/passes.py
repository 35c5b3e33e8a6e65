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
from forebay.fleet.hub.billing import Courier
from forebay.fleet.hub.cell import Cell
from forebay.fleet.hub.deciding import Decision, decide
from forebay.fleet.hub.identity import requester_of
from forebay.fleet.hub.keys import Keys
from forebay.fleet.hub.ledger import Ledger, commit, read_ledger
from forebay.fleet.hub.liveness import Liveness
from forebay.fleet.hub.metrics import FleetMetrics
from forebay.fleet.hub.policy import Policy
from forebay.fleet.hub.statuses import Statuses
from forebay.fleet.hub.telling import tell
from forebay.fleet.hub.world import World, read_world
from forebay.fleet.kube import Kube, KubeUnreachable
from forebay.fleet.resources.endpoint import LOGS_ANNOTATION
from forebay.queue.connection import REDIS_ERRORS, translate
from forebay.settings import Settings

logger = logging.getLogger(__name__)

_LOGS_SECONDS = 60
_LEAST_GAP_SECONDS = 0.1


class Passes:
    def __init__(self, kube: Kube, keys: Keys, settings: Settings) -> None:
        self._kube = kube
        self._keys = keys
        self._settings = settings
        self._cell = Cell(settings)
        self._liveness = Liveness(settings.fleet.lost_seconds)
        self._policy = Policy({})
        url, secret = settings.fleet.billing_url, settings.fleet.billing_secret
        self._courier = Courier(url, secret) if url and secret else None
        self._asks_for_logs: dict[tuple[str, str], float] = {}
        self.metrics = FleetMetrics()
        self.is_wanted = asyncio.Event()
        """Brings the next pass forward."""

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
            await self._cell.close()

    async def _make_one(self) -> None:
        # In this order: what is read later may be newer than the ledger, and must never be older.
        stored = await read_ledger(self._kube)
        sent, world = await asyncio.gather(dispatch.read_sent(self._kube), read_world(self._kube, stored.ledger))
        now = datetime.now(UTC)
        # In a thread, so that the webhook answers during a long plan.
        decision = await asyncio.to_thread(self._decide, world, self._less_delivered(stored.ledger), now)
        ledger = decision.ledger
        await finalizers.hold(self._kube, world, ledger)
        await commit(self._kube, stored, ledger)
        await finalizers.release(self._kube, world, ledger)

        if self._courier:
            self._courier.carry(ledger.letters)
        logs = self._wanted_logs(world)
        await dispatch.send(self._kube, sent, dispatch.orders_for(world, ledger, self._keys, self._cell.backlog, logs))
        statuses = Statuses(world, decision, now, logs)
        try:
            await self._cell.exchange(ledger, dispatch.listing(world, ledger, self._keys))
        except REDIS_ERRORS as error:
            raise translate(self._settings.shared_redis_url, error) from None
        finally:
            await tell(self._kube, statuses)
            self.metrics.update(statuses, self._cell.backlog.jobs, is_policy_valid=not self._policy.problem)

    def _less_delivered(self, ledger: Ledger) -> Ledger:
        owed = [each for each in ledger.letters if not (self._courier and self._courier.has_delivered(each))]
        return ledger.model_copy(update={"letters": owed})

    def _decide(self, world: World, ledger: Ledger, now: datetime) -> Decision:
        fleet = self._settings.fleet
        if world.policies != self._policy.texts:
            self._policy = Policy(world.policies)
            if self._policy.problem:
                logger.error("Nothing new is admitted until the policy is mended: %s", self._policy.problem)
        ledger = metering.meter(world, ledger, now, is_billed=self._courier is not None)
        if self._courier:
            ledger = metering.write_letters(world, ledger, now, timedelta(seconds=fleet.billing_seconds))
        ledger = ledger.model_copy(update={"lost": self._liveness.lost(world.clusters, ledger.lost, time.monotonic())})
        decision = decide(
            world,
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

    def _wanted_logs(self, world: World) -> set[str]:
        """Each new value of the annotation counts for a while, whatever the clock of whoever wrote it."""
        now = time.monotonic()
        asks = [
            (each.key, value) for each in world.endpoints if (value := each.metadata.annotations.get(LOGS_ANNOTATION))
        ]
        self._asks_for_logs = {ask: self._asks_for_logs.get(ask, now) for ask in asks}
        return {key for (key, _), since in self._asks_for_logs.items() if now - since < _LOGS_SECONDS}
