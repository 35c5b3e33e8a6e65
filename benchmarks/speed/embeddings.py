"""A worker's CPU for a large embedding reply, beside a program that only reads the reply and stores its bytes."""

import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.peers.only_storing import BODY
from benchmarks.rig import Rig, fresh_rig, running
from benchmarks.speed.backlog import REPLY_SECONDS, cost_between
from benchmarks.speed.contenders import FOREBAY, variables_of
from benchmarks.speed.table import Measure, Target, in_turns
from forebay import create_app

_JOBS, _DIMENSIONS = 400, 2048
_PEER = "Reading and storing alone"


def _cpu_ms(*, is_forebay: bool) -> float:
    with fresh_rig(REPLY_SECONDS) as rig:
        rig.set_options(dimensions=_DIMENSIONS)
        if is_forebay:
            _submit(rig)
        peer = [sys.executable, "-m", "benchmarks.peers.only_storing", str(_JOBS)]
        with FOREBAY.start(rig) if is_forebay else running(peer, variables_of(rig)) as process:
            return cost_between(rig, process, 0.2 * _JOBS, 0.8 * _JOBS).worker_ms


def _submit(rig: Rig) -> None:
    with create_app(redis_url=rig.redis_url) as app:
        app.tasks["forebay.embed"].delay_many([BODY] * _JOBS)


def measure(rounds: int) -> Iterator[Measure]:
    rows = in_turns(rounds, {"Forebay": partial(_cpu_ms, is_forebay=True), _PEER: partial(_cpu_ms, is_forebay=False)})
    yield Measure("Worker CPU for a 0.7 MB embedding reply, ms", rows, [Target(_PEER, most=1.5)])
