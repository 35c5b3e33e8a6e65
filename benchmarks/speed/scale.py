"""What a job costs Redis beside a million others, and among many tenants, adapters or servers."""

import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from benchmarks.peers import work
from benchmarks.rig import cpu_seconds, fresh_redis, running, simulated_servers, wait_until
from benchmarks.speed.backlog import REPLY_SECONDS
from benchmarks.speed.table import Measure, Target, in_turns
from forebay import create_app
from forebay.local.process import free_port
from forebay.queue.admin import controls
from forebay.queue.admin.status import read_brief_status
from forebay.queue.connection import connect
from forebay.queue.records import DEFAULT_QUEUE

_JOBS_A_ROUND, _JOBS_A_CALL, _CRITICAL_JOBS = 10_000, 250, 5


class Shape(NamedTuple):
    waiting: int = 0
    """The jobs that wait throughout, beyond those of a round."""
    tenants: int = 1
    adapters: int = 1
    servers: int = 1


class Round(NamedTuple):
    redis_ms: float
    worker_ms: float
    jobs_a_second: float
    critical_seconds: float


@contextmanager
def _cell(shape: Shape) -> Iterator[Callable[[], Round]]:
    """Yield the playing of one round. Between rounds the queue is paused."""
    models = [f"adapter-{number}" for number in range(shape.adapters)]
    pace = {"slots": 4096, "first_token_seconds": REPLY_SECONDS, "token_seconds": 0}
    with ExitStack() as stack:
        url, redis = stack.enter_context(fresh_redis())
        servers = stack.enter_context(simulated_servers(shape.servers, adapters=models, **pace))
        variables = {"REDIS_URL": url, "SERVERS": ",".join(servers), "METRICS_PORT": str(free_port())}
        command = [sys.executable, "-m", "forebay", "worker"]
        worker = stack.enter_context(running(command, {f"FOREBAY_{name}": each for name, each in variables.items()}))
        chat, client = (
            stack.enter_context(create_app(redis_url=url)).tasks["forebay.chat"],
            stack.enter_context(connect(url)),
        )
        numbers, tenants, adapters = itertools.count(), itertools.cycle(range(shape.tenants)), itertools.cycle(models)

        def submit(jobs: int) -> None:
            for _ in range(jobs // _JOBS_A_CALL):
                model = {"model": next(adapters)}
                chat.delay_many(
                    [work.body(next(numbers)) | model for _ in range(_JOBS_A_CALL)], tenant=str(next(tenants))
                )

        def ended() -> int:
            return int(client.hget("forebay:v1:totals", "success") or 0)

        def sample_at(job: float) -> tuple[float, ...]:
            wait_until(lambda: ended() >= job, f"job {job:,.0f}")
            return ended(), cpu_seconds(redis), cpu_seconds(worker), time.monotonic()

        def critical_seconds() -> float:
            started = time.monotonic()
            chat.delay(work.body(0), model=models[-1], lane="critical").get(timeout=60)
            return time.monotonic() - started

        def play_round() -> Round:
            before, done = cpu_seconds(redis), ended()
            submit(_JOBS_A_ROUND)
            submit_ms = 1000 * (cpu_seconds(redis) - before) / _JOBS_A_ROUND
            controls.pause(DEFAULT_QUEUE, is_paused=False).run(client)
            first, last = sample_at(done + 0.2 * _JOBS_A_ROUND), sample_at(done + 0.8 * _JOBS_A_ROUND)
            urgent = statistics.median(critical_seconds() for _ in range(_CRITICAL_JOBS))
            sample_at(done + _JOBS_A_ROUND)
            controls.pause(DEFAULT_QUEUE, is_paused=True).run(client)
            wait_until(lambda: not any(each.jobs for each in read_brief_status(client).workers), "the round's end")
            jobs, redis_cpu, worker_cpu, seconds = (after - at for at, after in zip(first, last, strict=True))
            return Round(submit_ms + 1000 * redis_cpu / jobs, 1000 * worker_cpu / jobs, jobs / seconds, urgent)

        controls.pause(DEFAULT_QUEUE, is_paused=True).run(client)
        submit(shape.waiting)
        yield play_round


def _beside_the_plainest(name: str, shape: Shape, plain: str, rounds: int) -> dict[str, list[Round]]:
    with _cell(shape) as in_shape, _cell(Shape(waiting=min(shape.waiting, _JOBS_A_ROUND))) as in_plain:
        return in_turns(rounds, {name: in_shape, plain: in_plain})


def _rows(played: dict[str, list[Round]], field: str) -> dict[str, list[float]]:
    return {name: [getattr(each, field) for each in rounds] for name, rounds in played.items()}


def of_tenants(rounds: int) -> Iterator[Measure]:
    played = _beside_the_plainest("1,000,000 waiting, 1,000 tenants", Shape(1_000_000, 1000), "One tenant", rounds)
    yield Measure("Redis CPU in a deep queue, ms", _rows(played, "redis_ms"), [Target("One tenant", most=1.3)])


def of_adapters(rounds: int) -> Iterator[Measure]:
    played = _beside_the_plainest("1,000 adapters", Shape(1000 * _JOBS_A_CALL, adapters=1000), "One adapter", rounds)
    for title, field in (("Redis CPU by adapters, ms", "redis_ms"), ("A critical job then, s", "critical_seconds")):
        yield Measure(title, _rows(played, field), [Target("One adapter", most=2)])


def of_servers(rounds: int) -> Iterator[Measure]:
    played = _beside_the_plainest("100 servers", Shape(_JOBS_A_ROUND, servers=100), "One server", rounds)
    yield Measure("Redis CPU by servers, ms", _rows(played, "redis_ms"), [Target("One server", most=1.3)])


def of_a_large_site(rounds: int) -> Iterator[Measure]:
    with _cell(Shape(1000 * _JOBS_A_CALL, tenants=1000, servers=100)) as play:
        played = in_turns(rounds, {"100 servers, 1,000 tenants": play})
    yield Measure("At full speed, jobs a second", _rows(played, "jobs_a_second"))
    yield Measure("Its Redis CPU for a job, ms", _rows(played, "redis_ms"))
    yield Measure("Its worker's CPU for a job, ms", _rows(played, "worker_ms"))
