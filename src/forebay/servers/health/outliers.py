"""Judging a server beside its peers: one that fails what the others answer is taken out, and tried again later."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

from forebay.servers.call import InferenceCall
from forebay.servers.health.canary import Target
from forebay.servers.health.monitor import FailedAttempt
from forebay.servers.server import Server
from forebay.settings import BreakerSettings

logger = logging.getLogger(__name__)

_CANARY_SECONDS = 2
"""A canary that takes longer than this was accepted, since a refusal comes at once."""
_ACCEPTED_SECONDS = 0.25
_LONGEST_HOLD_SECONDS = 2
_HOLD_STEP_SECONDS = 0.02
_MOST_DOUBTS = 3
"""Without proof against a server, a request is tried at no more than this many, so a bad one cannot tour them all."""
_MOST_RESTS = 5
_EARLY_TRIAL_SECONDS = 1
_MOST_TARGETS = 1000
_BURST_SHARE = 0.75
"""A burst is this share of the requests in a range, as those sent together can arrive in any order."""


@dataclass(eq=False)
class _Streak:
    """A run of failures at one server, with no answer between them."""

    started_at: float
    first_number: int
    last_number: int
    length: int = 0
    is_doubted: bool = False
    open_doubts: int = 0
    """How many of them were sent on to a peer, and have not yet been shown to be the request's own fault."""

    def add(self, failure: FailedAttempt) -> None:
        self.length += 1
        self.first_number = min(self.first_number, failure.number)
        self.last_number = max(self.last_number, failure.number)

    def is_a_burst(self, least: int) -> bool:
        """Return whether the server failed nearly all that it was sent for a while, as bad requests seldom make it."""
        return self.length >= max(least, _BURST_SHARE * (self.last_number - self.first_number + 1))


@dataclass(eq=False)
class _Record:
    """How one server has done with one route and model."""

    answered_at: float = -math.inf
    youngest_answer_sent_at: float = -math.inf
    failed_at: float = -math.inf
    proven_through: int = -1
    """The server's count of incidents when it last answered. After a new one it may have restarted differently."""
    streak: _Streak | None = None
    is_overloaded: bool = False
    """Whether it has turned a request away since its last answer."""
    refuses_canary: bool = False
    is_proven_faulty: bool = False
    """Whether, since its last answer, a peer has answered a request that failed here."""
    tried_at: float = -math.inf
    trial_at: float = math.inf
    """While it is taken out, the time at which it may have one trial request."""
    rests: int = 0

    @property
    def has_proof_against_it(self) -> bool:
        return self.is_proven_faulty or self.refuses_canary


class Outliers:
    """Takes out a server that fails what its peers answer. It judges each route and model apart."""

    def __init__(self, settings: BreakerSettings, on_change: Callable[[], None]) -> None:
        self._settings = settings
        self._on_change = on_change
        self._records: dict[Target, dict[Server, _Record]] = {}
        self._ejected: dict[Target, frozenset[Server]] = {}

    def ejected(self, target: Target) -> Collection[Server]:
        return self._ejected.get(target, ())

    def problem_of(self, server: Server) -> str | None:
        """Say why the server is out, if it is. Any thread may call this."""
        for (route, model), servers in list(self._ejected.items()):
            record = self._records.get(Target(route, model), {}).get(server)
            if server in servers and record and record.has_proof_against_it:
                return (
                    f"It fails {route.path} for {model!r} where other servers answer, so it gets only a trial request"
                )
        return None

    def is_due(self, server: Server, target: Target) -> bool:
        return time.monotonic() >= self._record(server, target).trial_at

    def take_trial(self, target: Target, call: InferenceCall, ready: Collection[str]) -> str | None:
        """Return a server that was taken out and is due a trial, if this request suits. `ready` are its other
        choices."""
        for server in self.ejected(target):
            record, now = self._record(server, target), time.monotonic()
            # An urgent request is put at stake only if no other has come along.
            due = record.trial_at + self._settings.reset_seconds * call.is_urgent
            is_spare = now >= due and not call.failed_at
            if server.is_ready and now >= record.trial_at and (is_spare or server.url in ready):
                self._rest(record)
                return server.url
        return None

    def hurry(self, target: Target) -> None:
        for server in self.ejected(target):
            record = self._record(server, target)
            record.trial_at = min(record.trial_at, record.tried_at + _EARLY_TRIAL_SECONDS)

    def note_answer(
        self, server: Server, target: Target, call: InferenceCall, sent_at: float, peers: dict[str, Server]
    ) -> None:
        record = self._record(server, target)
        record.answered_at = time.monotonic()
        record.youngest_answer_sent_at = max(record.youngest_answer_sent_at, sent_at)
        record.is_overloaded = False
        # A request that it took before its failures began says nothing about those.
        if record.streak is None or sent_at > record.streak.started_at:
            if record.is_proven_faulty and server in self.ejected(target):
                logger.warning("Inference server at %s answers %s again", server.url, target.route.path)
            record.refuses_canary = record.is_proven_faulty = False
            record.proven_through = server.incidents
            self._clear(server, target, record)
        for url in call.doubts:
            if (doubted := peers.get(url)) and doubted is not server:
                self._confirm_fault(doubted, target)

    def note_overload(self, server: Server, target: Target) -> None:
        self._record(server, target).is_overloaded = True

    async def doubt(
        self, server: Server, failure: FailedAttempt, call: InferenceCall, offering: Sequence[Server]
    ) -> bool:
        """Return whether the failure may be the server's own fault, in which case the call is set to go to a peer."""
        target = failure.target
        record = self._record(server, target)
        record.failed_at = max(record.failed_at, failure.at)
        streak = record.streak = record.streak or _Streak(failure.at, failure.number, failure.number)
        streak.add(failure)
        if verifiers := await self._verifiers(server, failure, call, offering, streak):
            streak.is_doubted = True
            streak.open_doubts += 1
            call.doubts[server.url] = failure.error.retryable
            call.verifiers = frozenset(verifier.url for verifier in verifiers)
            if streak is record.streak and streak.length >= self._settings.failures:
                self._eject(server, target, record)
            return True

        if len(offering) == 1:
            record.is_proven_faulty = False
        if server in self.ejected(target) and not record.is_proven_faulty:
            self._clear(server, target, record)
        # The request is bad, so it pays for the attempts that were let pass. A server is cleared once all its are.
        for peer in offering:
            if peer.url in call.doubts and not (theirs := self._record(peer, target)).is_proven_faulty:
                call.attempts += call.doubts[peer.url]
                if theirs.streak:
                    theirs.streak.open_doubts -= 1
                if not (theirs.streak and theirs.streak.open_doubts > 0):
                    self._clear(peer, target, theirs)
        call.doubts, call.verifiers = {}, frozenset()
        return False

    async def _verifiers(
        self, server: Server, failure: FailedAttempt, call: InferenceCall, offering: Sequence[Server], streak: _Streak
    ) -> list[Server]:
        """Return the peers that should try the request, or none if this server's word can be trusted."""
        target = failure.target
        record = self._record(server, target)

        def peers() -> dict[Server, _Record]:
            others = (peer for peer in offering if peer is not server and not peer.is_draining)
            records = {peer: self._record(peer, target) for peer in others if peer not in self.ejected(target)}
            return {peer: theirs for peer, theirs in records.items() if not theirs.is_proven_faulty}

        # A second answer needs a new run of the job, which would not know of the doubt, and so never pay for it.
        is_one_cut_stream = (
            call.first_chunk_at and not record.is_proven_faulty and streak.length < self._settings.failures
        )
        if is_one_cut_stream or not peers():
            return []
        if not (failure.error.retryable or record.is_proven_faulty or streak.is_doubted):
            with suppress(TimeoutError):
                async with asyncio.timeout(_CANARY_SECONDS):
                    record.refuses_canary = await server.checks.is_refused(target)
        if record.has_proof_against_it:
            # This is proof enough to wait for a peer that is away.
            sound = {
                peer: theirs for peer, theirs in peers().items() if peer.is_healthy or theirs.answered_at > -math.inf
            }
            if found := [
                peer for peer, theirs in sound.items() if record.is_proven_faulty or not theirs.refuses_canary
            ]:
                return found
        if len(call.doubts) >= _MOST_DOUBTS:
            return []
        is_cleared = not streak.is_doubted and await _accepts_others(server, record, failure, peers())
        # A server can recover between a burst of refusals and the next request.
        if is_cleared and not streak.is_a_burst(self._settings.failures):
            if record.streak is streak and not streak.is_doubted:
                record.streak = None
            return []

        others = {peer: theirs for peer, theirs in peers().items() if peer.is_healthy and peer.url not in call.doubts}
        better = await _those_that_fare_better(others, target, streak)
        proven = [peer for peer, theirs in better.items() if theirs.proven_through == peer.incidents]
        if not (failure.error.retryable or streak.is_doubted):
            # A bad request is to be sent once, so a refusal is doubted only as part of a pattern.
            is_proven = record.proven_through == server.incidents
            if streak.length < (self._settings.failures if is_proven else 1 if proven else 2):
                return []
        return proven or list(better)

    def _record(self, server: Server, target: Target) -> _Record:
        try:
            return self._records[target][server]
        except KeyError:
            if len(self._records) >= _MOST_TARGETS:
                self._records = {kept: self._records[kept] for kept in self._ejected}
            records = {peer: theirs for peer, theirs in self._records.get(target, {}).items() if not peer.is_retired}
            self._records[target] = records
            self._set_ejected(target, records.keys() & self.ejected(target))
            return records.setdefault(server, _Record())

    def _confirm_fault(self, server: Server, target: Target) -> None:
        record = self._record(server, target)
        if record.streak and not record.is_proven_faulty:
            record.is_proven_faulty = True
            if server in self.ejected(target) and not record.rests:
                self._rest(record)
            self._announce(server, target, record)

    def _eject(self, server: Server, target: Target, record: _Record) -> None:
        if server not in self.ejected(target):
            self._rest(record)
            self._set_ejected(target, {*self.ejected(target), server})
            self._announce(server, target, record)
            self._on_change()

    def _announce(self, server: Server, target: Target, record: _Record) -> None:
        if record.is_proven_faulty and server in self.ejected(target):
            logger.warning("Inference server at %s is taken out. %s", server.url, self.problem_of(server))

    def _rest(self, record: _Record) -> None:
        # Without proof it may only have met a run of bad requests, and is soon tried again.
        record.rests, record.tried_at = min(record.rests + record.has_proof_against_it, _MOST_RESTS), time.monotonic()
        seconds = record.rests * self._settings.reset_seconds
        record.trial_at = record.tried_at + (seconds or min(_EARLY_TRIAL_SECONDS, self._settings.reset_seconds))

    def _clear(self, server: Server, target: Target, record: _Record) -> None:
        record.streak = None
        if record.trial_at != math.inf:
            record.rests, record.trial_at = 0, math.inf
            self._set_ejected(target, set(self.ejected(target)) - {server})
            self._on_change()

    def _set_ejected(self, target: Target, servers: Collection[Server]) -> None:
        if servers:
            self._ejected[target] = frozenset(servers)
        else:
            self._ejected.pop(target, None)


async def _those_that_fare_better(
    peers: dict[Server, _Record], target: Target, streak: _Streak
) -> dict[Server, _Record]:
    """Return the peers that are doing better. If none is known to, wait briefly for their present requests."""
    asked_at = time.monotonic()
    while True:
        now = time.monotonic()
        oldest = {peer: _oldest_open(peer, target, -math.inf) for peer in peers}
        better = {
            peer: theirs
            for peer, theirs in peers.items()
            if _has_done_better(theirs, streak) or now - oldest[peer] >= _ACCEPTED_SECONDS
        }
        if better or min(oldest.values(), default=math.inf) > asked_at:
            return better
        await asyncio.sleep(_HOLD_STEP_SECONDS)


def _has_done_better(theirs: _Record, streak: _Streak) -> bool:
    is_in_trouble = theirs.is_overloaded or (theirs.streak is not None and theirs.streak.is_doubted)
    return theirs.answered_at > streak.started_at or (theirs.failed_at < streak.started_at and not is_in_trouble)


async def _accepts_others(server: Server, record: _Record, failure: FailedAttempt, peers: Collection[Server]) -> bool:
    """Return whether the server answers, or at least keeps, a request sent after the failure. It waits briefly."""
    accepted_seconds = _ACCEPTED_SECONDS + 2 * failure.seconds
    deadline = time.monotonic() + min(2 * accepted_seconds, _LONGEST_HOLD_SECONDS)
    # A server error can come at any point of an answer, so only a whole answer speaks against one.
    is_keeping_enough = not failure.error.retryable and record.proven_through == server.incidents
    while record.youngest_answer_sent_at <= failure.at:
        oldest, now = _oldest_open(server, failure.target, failure.at), time.monotonic()
        if is_keeping_enough and now - oldest >= accepted_seconds:
            break
        # While there is traffic, another request is about to show what the server makes of it.
        expects_one = now - failure.at < _ACCEPTED_SECONDS and any(each.open_requests for each in (server, *peers))
        if now >= deadline or (oldest == math.inf and not expects_one):
            return False
        await asyncio.sleep(_HOLD_STEP_SECONDS)
    return True


def _oldest_open(server: Server, target: Target, after: float) -> float:
    times = (request.sent_at for request in server.progress.requests if request.target == target)
    return next((sent_at for sent_at in times if sent_at > after), math.inf)
