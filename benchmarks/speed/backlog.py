"""Submitting a backlog and working it off: what a job costs the worker, Redis and the producer."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.rig import Rig, cpu_seconds, family, fresh_rig, running, wait_until
from benchmarks.speed import file_run
from benchmarks.speed.contenders import (
    BARE_TASKIQ,
    CELERY,
    DRAMATIQ,
    FOREBAY,
    ONE_BY_ONE,
    TASKIQ,
    Contender,
    variables_of,
)
from benchmarks.speed.table import Measure, Target, in_turns
from forebay.queue.connection import connect

REPLY_SECONDS = 0.05
_SCRIPT_ROWS = 5_000


class Cost(NamedTuple):
    worker_ms: float
    redis_ms: float
    jobs_a_second: float
    mib: float
    submits_a_second: float = 0
    waiting_bytes: float = 0


def cost_between(rig: Rig, worker: psutil.Process, first_job: float, last_job: float) -> Cost:
    """From one request that the server sees to another, which leaves out the start and the last stragglers."""

    def sample_at(job: float) -> tuple[float, ...]:
        wait_until(lambda: rig.server_state()["requests"] >= job, f"request {job:,.0f}")
        return rig.server_state()["requests"], cpu_seconds(worker), cpu_seconds(rig.redis_process), time.monotonic()

    first, last = sample_at(first_job), sample_at(last_job)
    jobs, worker_cpu, redis_cpu, seconds = (after - before for before, after in zip(first, last, strict=True))
    # Proportional, so that pages which forked processes share count once.
    mib = sum(member.memory_full_info().pss for member in family(worker)) / 2**20
    return Cost(1000 * worker_cpu / jobs, 1000 * redis_cpu / jobs, jobs / seconds, mib)


def _redis_bytes(rig: Rig) -> int:
    """Return the memory in use, less what Redis has taken for its scripts and its clients."""
    with connect(rig.redis_url) as client:
        memory = client.info("memory")
    return int(memory["used_memory"] - memory["used_memory_scripts"] - memory["mem_clients_normal"])


def cost_of(contender: Contender) -> Cost:
    with fresh_rig(REPLY_SECONDS) as rig:
        before, empty = cpu_seconds(rig.redis_process), _redis_bytes(rig)
        submitted = contender.ask(rig, "submit", contender.jobs)
        submit_ms = 1000 * (cpu_seconds(rig.redis_process) - before) / contender.jobs
        waiting = (_redis_bytes(rig) - empty) / contender.jobs
        with contender.start(rig) as worker:
            cost = cost_between(rig, worker, 0.2 * contender.jobs, 0.9 * contender.jobs)
            if contender.ask(rig, "collect", submitted["ids"]) != list(range(contender.jobs)):
                raise SystemExit(f"{contender.name} has stored a wrong result")
    return cost._replace(
        redis_ms=cost.redis_ms + submit_ms, submits_a_second=submitted["a_second"], waiting_bytes=waiting
    )


def _cost_of_script() -> Cost:
    with fresh_rig(REPLY_SECONDS) as rig, tempfile.TemporaryDirectory() as folder:
        source, output = file_run.write_rows(Path(folder), _SCRIPT_ROWS), Path(folder) / "replies.jsonl"
        with running(file_run.script_command(source, output), variables_of(rig)) as script:
            cost = cost_between(rig, script, 0.2 * _SCRIPT_ROWS, 0.8 * _SCRIPT_ROWS)
            wait_until(lambda: script.status() == psutil.STATUS_ZOMBIE, "the script's end")
        file_run.check_replies(output, _SCRIPT_ROWS)
    return cost


def measure(rounds: int) -> Iterator[Measure]:
    queues = (FOREBAY, TASKIQ, BARE_TASKIQ, DRAMATIQ, CELERY, ONE_BY_ONE)
    ways: dict[str, Callable[[], Cost]] = {each.name: partial(cost_of, each) for each in queues}
    costs = in_turns(rounds, ways | {file_run.SCRIPT: _cost_of_script})

    def rows(field: str, *left_out: str) -> dict[str, list[float]]:
        return {name: [getattr(cost, field) for cost in each] for name, each in costs.items() if name not in left_out}

    cheaper = [Target(TASKIQ.name, most=0.5), Target(BARE_TASKIQ.name, most=1), Target(CELERY.name, most=0.4)]
    yield Measure("Worker CPU for a job, ms", rows("worker_ms", ONE_BY_ONE.name), cheaper)
    yield Measure("Jobs a second", rows("jobs_a_second", ONE_BY_ONE.name, BARE_TASKIQ.name))
    yield Measure("Worker's memory, MiB", rows("mib", ONE_BY_ONE.name, BARE_TASKIQ.name))
    light = [Target(TASKIQ.name, most=0.7)]
    yield Measure("Redis CPU for a job, ms", rows("redis_ms", file_run.SCRIPT, BARE_TASKIQ.name), light)
    submits = rows("submits_a_second", file_run.SCRIPT, BARE_TASKIQ.name)
    yield Measure("Submits a second", submits, [Target(CELERY.name, least=5)])
    waiting = {name: each for name, each in rows("waiting_bytes").items() if name in (FOREBAY.name, CELERY.name)}
    yield Measure("Redis memory for a waiting job, bytes", waiting, [Target(CELERY.name, most=1)])
