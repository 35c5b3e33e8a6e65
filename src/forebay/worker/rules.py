"""Decides which of the waiting jobs this worker can run at the moment."""

from collections.abc import Iterable

from forebay.errors import InvalidModel
from forebay.protocol.routes import ROUTES
from forebay.queue.records import DEEPEST, Need, Rule, ServerSet
from forebay.servers.pool import ServerPool
from forebay.worker.slots import Slots

_MOST_REMEMBERED = 64


class ClaimRules:
    """Gives a rule for each need that the claim script has reported as waiting."""

    def __init__(self, servers: ServerPool, slots: Slots) -> None:
        self._servers = servers
        self._slots = slots
        self._needs: set[Need] = set()

    def learn(self, needs: Iterable[Need]) -> None:
        # Needs that have stopped waiting are kept while they are few, which saves a round trip when they return.
        if len(self._needs) > _MOST_REMEMBERED:
            self._needs.clear()
        self._needs.update(needs)

    def current(self) -> dict[Need, Rule]:
        return {need: self._rule(need) for need in self._needs}

    def _rule(self, need: Need) -> Rule:
        if need.is_always_met:
            return True
        if need.is_task:
            # A task may call no model, so it runs during an outage, until one of its jobs turns out to need one.
            is_stuck = self._slots.suspended_for_outage[need.name] and not self._servers.any_is_healthy
            # At the last depth a job's children have the same need, and a limit would shut them out.
            return not is_stuck and (self._slots.has_room_to_suspend(need) or need.depth == DEEPEST)
        if need.kind not in ROUTES:
            # Queued by a later release, and left for its workers.
            return False
        try:
            urls = self._servers.ready_for(ROUTES[need.kind], need.name).servers
        except InvalidModel:
            # Claimed so that it can fail, for which it needs no permit.
            return True
        return ServerSet(urls, self._servers.pool_of(urls)) if urls else False
