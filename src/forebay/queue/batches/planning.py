"""Forecasts when batches end, and chooses those that go ahead for their deadlines. It reads no clock and no Redis.

A row's work is the time that its requests spend at the servers. The batches of one tenant, lane and model have a
measured capacity for such work, which they share by tokens, once those that go ahead have had theirs.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_WINDOW_SECONDS = 60
_LEAST_SAMPLES, _LEAST_SECONDS = 8, 0.9
_LEAST_PATIENCE_SECONDS = 10
_PATIENCE_IN_ROWS = 3
_MARGIN, _MARGIN_SECONDS = 1.25, 3
"""A batch goes ahead once its forecast, with this much added, passes its deadline."""
_NEAR_SECONDS = 60
"""Until there is a rate, a batch goes ahead if its deadline is this near."""
_MOST_ROUNDS = 10
_OVERDUE_SECONDS = 2**32
"""Added to a deadline that has passed, so that the batch yields to those that can still meet theirs."""


class Progress(NamedTuple):
    """One reading of a batch."""

    id: str
    tenant: str
    lane: str
    label: str
    deadline: float | None
    is_moving: bool
    """Whether it is open and nothing holds it."""
    rows_left: float
    ended: int
    cost: float
    busy_seconds: float
    """This and `cost` are the sums over the jobs that have `ended`."""


class Plan(NamedTuple):
    seconds_left: float | None
    quiet_seconds: float
    """For how long no row of its tenant, lane and model has moved."""
    is_stalled: bool
    due: float | None
    """Its place among the batches that go ahead, if it is one of them."""


class _Sample(NamedTuple):
    at: float
    ended: int
    busy_seconds: float


@dataclass
class _Pace:
    """The measured speed of the batches that share a tenant, a lane and a model."""

    moved_at: float
    samples: deque[_Sample] = field(default_factory=deque)
    rows_a_second: float = 0
    busy_a_second: float = 0

    @property
    def row_seconds(self) -> float:
        return self.busy_a_second / self.rows_a_second if self.rows_a_second else 0

    def is_stalled(self, now: float) -> bool:
        return now - self.moved_at > max(_LEAST_PATIENCE_SECONDS, _PATIENCE_IN_ROWS * self.row_seconds)

    def rest(self, now: float) -> None:
        self.samples.clear()
        self.moved_at = now

    def note(self, now: float, ended: int, busy_seconds: float) -> None:
        """Add what has been done since the last reading. A rate runs from one end to another, as ends come in waves."""
        if self.rows_a_second and self.is_stalled(now):
            self.samples.clear()
        samples, self.moved_at = self.samples, now
        last = samples[-1] if samples else _Sample(now, 0, 0)
        samples.append(_Sample(now, last.ended + ended, last.busy_seconds + busy_seconds))
        while len(samples) > _LEAST_SAMPLES and samples[1].at < now - _WINDOW_SECONDS:
            samples.popleft()
        first, last = samples[0], samples[-1]
        if last.ended > first.ended and last.at >= first.at + _LEAST_SECONDS:
            self.rows_a_second = (last.ended - first.ended) / (last.at - first.at)
            self.busy_a_second = (last.busy_seconds - first.busy_seconds) / (last.at - first.at)


class _Work(NamedTuple):
    """What is left of a batch."""

    id: str
    deadline: float | None
    seconds: float
    """How long it would take alone."""
    cost: float


class Planner:
    """Turns readings of all open batches, about a second apart, into plans."""

    def __init__(self) -> None:
        self._last: dict[str, Progress] = {}
        self._paces: dict[tuple[str, str, str], _Pace] = {}

    def plan(self, now: float, batches: Iterable[Progress]) -> dict[str, Plan]:
        """Return a plan for each batch that is moving. Pass an ended one once more, so that its last rows count."""
        groups: defaultdict[tuple[str, str, str], list[Progress]] = defaultdict(list)
        for batch in batches:
            groups[batch.tenant, batch.lane, batch.label].append(batch)
        self._paces = {key: self._measured(key, group, now) for key, group in groups.items()}
        self._last = {batch.id: batch for group in groups.values() for batch in group}
        work = {key: _work_of(group, self._paces[key]) for key, group in groups.items()}
        horizons: defaultdict[tuple[str, str], float] = defaultdict(float)
        for key in groups:
            horizon = _horizon(work[key], now) if work[key] else now + _NEAR_SECONDS
            # A batch that goes ahead takes from the tenant's other models too.
            horizons[key[:2]] = max(horizons[key[:2]], horizon)

        plans = {}
        for key, group in groups.items():
            pace, horizon = self._paces[key], horizons[key[:2]]
            left = _seconds_left(work[key], horizon, now)
            for batch in filter(lambda batch: batch.is_moving, group):
                due = _due(batch.deadline, horizon, now)
                plans[batch.id] = Plan(left.get(batch.id), now - pace.moved_at, pace.is_stalled(now), due)
        return plans

    def _measured(self, key: tuple[str, str, str], group: list[Progress], now: float) -> _Pace:
        pace = self._paces.get(key) or _Pace(now)
        pairs = [(batch, self._last[batch.id]) for batch in group if batch.id in self._last]
        ended = sum(batch.ended - last.ended for batch, last in pairs)
        busy_seconds = sum(batch.busy_seconds - last.busy_seconds for batch, last in pairs)
        if not any(batch.is_moving for batch in group):
            pace.rest(now)
        elif ended > 0 or busy_seconds > 0:
            pace.note(now, ended, busy_seconds)
        return pace


def _work_of(group: Sequence[Progress], pace: _Pace) -> list[_Work]:
    """Return what is left of each moving batch, or nothing without a rate. An unstarted one is taken to be typical."""
    if not pace.rows_a_second:
        return []
    typical_cost = sum(batch.cost for batch in group) / max(sum(batch.ended for batch in group), 1) or 1
    work = []
    for batch in filter(lambda batch: batch.is_moving, group):
        if batch.ended and batch.busy_seconds and batch.cost and pace.busy_a_second:
            seconds, cost = batch.busy_seconds / batch.ended / pace.busy_a_second, batch.cost / batch.ended
        else:
            seconds, cost = 1 / pace.rows_a_second, typical_cost
        rows = max(batch.rows_left, 0.001)
        work.append(_Work(batch.id, batch.deadline, rows * seconds, rows * cost))
    return work


def _due(deadline: float | None, horizon: float, now: float) -> float | None:
    if deadline is None or deadline > max(horizon, now):
        return None
    return deadline if deadline > now else deadline + _OVERDUE_SECONDS


def _horizon(work: Sequence[_Work], now: float) -> float:
    """Return the latest deadline that is at risk. All up to it go ahead, or a later one could sink an earlier one."""
    horizon = now
    for _ in range(_MOST_ROUNDS):
        left = _seconds_left(work, horizon, now)
        at_risk = [
            each.deadline
            for each in work
            if each.deadline and horizon < each.deadline < now + left[each.id] * _MARGIN + _MARGIN_SECONDS
        ]
        if not at_risk:
            break
        horizon = max(at_risk)
    return horizon


def _seconds_left(work: Sequence[_Work], horizon: float, now: float) -> dict[str, float]:
    """Return when each ends, if those that are due by `horizon` go one by one, and the rest then take turns by cost."""
    left, elapsed = {}, 0.0
    dues = {each.id: _due(each.deadline, horizon, now) for each in work}
    for each in sorted((each for each in work if dues[each.id]), key=lambda each: dues[each.id] or 0):
        left[each.id] = elapsed = elapsed + each.seconds
    sharing = sorted((each for each in work if not dues[each.id]), key=lambda each: each.cost)
    seconds_a_token, served = sum(each.seconds / each.cost for each in sharing), 0.0
    for each in sharing:
        left[each.id] = elapsed = elapsed + (each.cost - served) * seconds_a_token
        seconds_a_token, served = seconds_a_token - each.seconds / each.cost, each.cost
    return left
