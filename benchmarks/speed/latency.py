"""The time that the queue adds to one job on an idle system, from `delay` to the return of `get`."""

import statistics
from collections.abc import Iterator
from functools import partial

from benchmarks.rig import Rig, fresh_rig
from benchmarks.speed.contenders import CELERY, FOREBAY, Contender
from benchmarks.speed.table import Measure, Target, in_turns

_REPLY_SECONDS = 0.01
_WARM_UP, _JOBS = 20, 80


def _added_ms(contender: Contender, rig: Rig) -> float:
    times = contender.ask(rig, "round_trips", _WARM_UP + _JOBS)
    return float(statistics.median(times["queued"][_WARM_UP:]) - statistics.median(times["direct"][_WARM_UP:]))


def measure(rounds: int) -> Iterator[Measure]:
    with (
        fresh_rig(_REPLY_SECONDS) as ours,
        fresh_rig(_REPLY_SECONDS) as theirs,
        FOREBAY.start(ours),
        CELERY.start(theirs),
    ):
        ways = {each.name: partial(_added_ms, each, rig) for each, rig in ((FOREBAY, ours), (CELERY, theirs))}
        rows = in_turns(rounds, ways)
    yield Measure("Added to one job, ms", rows, [Target(CELERY.name, most=0.6)])
