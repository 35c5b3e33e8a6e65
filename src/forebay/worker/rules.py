"""Decides which of the waiting jobs this worker can run at the moment."""

import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from forebay.errors import InvalidModel
from forebay.protocol.routes import ROUTES
from forebay.queue.claiming import encode_rules
from forebay.queue.records import DEEPEST, Need, Rule, ServerSet
from forebay.servers.pool import ServerPool
from forebay.worker.slots import Slots

_MOST_REMEMBERED = 4096
_MOST_BUSY, _LONGEST_KEPT_SECONDS = 1 / 50, 1
"""Rules that take long to work out, as for thousands of adapters, are kept until the servers change or for a moment."""
_LOOK_AT_ALL_SECONDS = 2


class Rules(NamedTuple):
    by_need: Mapping[Need, Rule]
    """This is the same object for as long as no rule changes."""
    text: bytes
    looks_at_all: bool


class ClaimRules:
    """Gives a rule for each need that the claim script has reported as waiting."""

    def __init__(self, servers: ServerPool, slots: Slots) -> None:
        self._servers = servers
        self._slots = slots
        self._needs: set[Need] = set()
        self._tasks: list[Need] = []
        self._latest = Rules({}, b"", looks_at_all=False)
        self._good_until = self._look_at_all_at = 0.0

    def learn(self, needs: Iterable[Need]) -> None:
        # Needs that have stopped waiting are kept, which saves a round trip when they return.
        if len(self._needs) > _MOST_REMEMBERED:
            self._needs.clear()
        self._needs.update(needs)
        self._tasks = [need for need in self._needs if need.is_task]
        self.forget_servers()

    def forget_servers(self) -> None:
        self._good_until = 0

    def current(self) -> Rules:
        now, known = time.monotonic(), self._latest.by_need
        if now >= self._good_until or any(self._rule(need) != known[need] for need in self._tasks):
            cpu_before = time.thread_time()
            rules = {need: self._rule(need) for need in self._needs}
            self._good_until = now + min((time.thread_time() - cpu_before) / _MOST_BUSY, _LONGEST_KEPT_SECONDS)
            if rules != known:
                self._latest, self._look_at_all_at = Rules(rules, encode_rules(rules), looks_at_all=False), 0
        if now < self._look_at_all_at:
            return self._latest
        self._look_at_all_at = now + _LOOK_AT_ALL_SECONDS
        return self._latest._replace(looks_at_all=True)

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
