"""What a job costs Redis while a million others wait, of a thousand tenants."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from benchmarks.peers import work
from benchmarks.rig import cpu_seconds, fresh_rig, wait_until
from benchmarks.speed.backlog import REPLY_SECONDS, cost_between
from benchmarks.speed.contenders import FOREBAY
from benchmarks.speed.table import Measure, Target, in_turns
from forebay import create_app
from forebay.queue.admin import controls
from forebay.queue.connection import connect
from forebay.queue.records import DEFAULT_QUEUE

WAITING, TENANTS = 1_000_000, 1_000
_JOBS_A_ROUND, _JOBS_A_CALL = 10_000, 250


@contextmanager
def _cell(waiting: int, tenants: int) -> Iterator[Callable[[], float]]:
    """Yields the playing of one round. Between rounds the queue is paused."""
    with (
        fresh_rig(REPLY_SECONDS) as rig,
        create_app(redis_url=rig.redis_url) as app,
        connect(rig.redis_url) as client,
        FOREBAY.start(rig) as worker,
    ):
        names, bodies = itertools.cycle(map(str, range(tenants))), list(map(work.body, range(_JOBS_A_CALL)))

        def submit(jobs: int) -> None:
            for _ in range(jobs // _JOBS_A_CALL):
                app.tasks["forebay.chat"].delay_many(bodies, tenant=next(names))

        def play_round() -> float:
            before, done = cpu_seconds(rig.redis_process), rig.server_state()["requests"]
            submit(_JOBS_A_ROUND)
            submit_ms = 1000 * (cpu_seconds(rig.redis_process) - before) / _JOBS_A_ROUND
            controls.pause(DEFAULT_QUEUE, is_paused=False).run(client)
            cost = cost_between(rig, worker, done + 0.2 * _JOBS_A_ROUND, done + 0.9 * _JOBS_A_ROUND)
            controls.pause(DEFAULT_QUEUE, is_paused=True).run(client)
            wait_until(lambda: not rig.server_state()["in_flight"], "the round's end")
            return submit_ms + cost.redis_ms

        controls.pause(DEFAULT_QUEUE, is_paused=True).run(client)
        submit(waiting)
        yield play_round


def measure(rounds: int) -> Iterator[Measure]:
    shallow = f"{_JOBS_A_ROUND:,} waiting, one tenant"
    with _cell(WAITING, TENANTS) as in_deep, _cell(0, 1) as in_shallow:
        rows = in_turns(rounds, {f"{WAITING:,} waiting, {TENANTS:,} tenants": in_deep, shallow: in_shallow})
    yield Measure("Redis CPU in a deep queue, ms", rows, [Target(shallow, most=1.2)])
