"""Where Redis's work for a job goes: the scripts alone, with no worker and no server."""

import itertools
import json
import re
import statistics
import uuid
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

from benchmarks.peers import work
from benchmarks.rig import fresh_redis
from benchmarks.speed.table import in_turns
from forebay.admission.sizes import RequestUsage
from forebay.messages.build import make_job
from forebay.messages.parse import EnqueueSettings
from forebay.protocol.routes import CHAT
from forebay.queue import claiming, consumer, finishing, producer
from forebay.queue.connection import Redis, connect
from forebay.queue.records import DEFAULT_QUEUE, Claim, FreeSlots, JobCommit, Need, NewJob, Release, ServerSet
from forebay.queue.scripts import ScriptCall
from forebay.settings import AdmissionSettings, Settings

T = TypeVar("T")

_ROUNDS = 5
_RESULT = json.dumps({"status": "SUCCESS", "result": "x" * 600}).encode()
_SETTINGS = Settings()


class Case(NamedTuple):
    at_once: int = 64
    tenants: int = 1
    servers: int = 1
    adapters: int = 1
    jobs: int = 6400


CASES = {
    "64 jobs a call": Case(),
    "8 jobs a call": Case(at_once=8, jobs=3200),
    "One job a call": Case(at_once=1, jobs=400),
    "1,000 tenants": Case(tenants=1000),
    "1,000 adapters": Case(adapters=1000, jobs=32_000),
    "100 servers": Case(servers=100),
}


class Meter:
    """Runs scripts, and adds up what a reading of Redis has grown by in each."""

    def __init__(self, client: Redis, read: Callable[[], float]) -> None:
        self.spent: defaultdict[str, float] = defaultdict(float)
        self._client = client
        self._read = read

    def run(self, call: ScriptCall[T], jobs: int = 1) -> T:
        before, reply = self._read(), call.run(self._client)
        self.spent[call.script] += (self._read() - before) / jobs
        return reply


def cpu_ms(_: Redis, process: psutil.Process) -> float:
    return int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[0]) / 10**6


def commands(client: Redis, _: psutil.Process) -> float:
    """Count the commands that scripts have made. The calls of the scripts themselves are left out."""
    stats = client.info("commandstats")
    return float(sum(each["calls"] for name, each in stats.items() if not re.match("cmdstat_(eval|info)", name)))


def _job(number: int, case: Case) -> NewJob:
    place = {"queue": DEFAULT_QUEUE, "lane": "default", "tenant": str(number % case.tenants)}
    body = work.body(number) | {"model": f"adapter-{number % case.adapters}"}
    job = make_job(CHAT.task_name, [body], job_id=str(uuid.uuid4()), **place)
    job.size = EnqueueSettings.of(_SETTINGS).sizer.measure(CHAT, body)
    return job


def _options(case: Case) -> dict[str, Any]:
    servers = ServerSet(tuple(f"http://gpu-{number}:8000" for number in range(case.servers)))
    rules = claiming.encode_rules({Need(CHAT.name, f"adapter-{number}"): servers for number in range(case.adapters)})
    # With no worker to probe the servers, a cap stands in for the limit that it would find.
    admission = AdmissionSettings(find_limit=False, max_requests=256)
    return {"queues": [DEFAULT_QUEUE], "rules": rules, "admission": admission, "routing": _SETTINGS.routing} | {
        "slots": FreeSlots(*[case.at_once] * 4),
        "looks_at_all": False,
    }


def _finish(step: int, claim: Claim) -> ScriptCall[set[str]]:
    commits = [JobCommit(lease, {lease.id: _RESULT}, outcome="success") for lease in claim.leases]
    releases = [Release(lease.token, RequestUsage((250, 16), 0.05, model=lease.need.name)) for lease in claim.leases]
    return finishing.finish("w", step, commits=commits, releases=releases, ttl=600)


def measure(case: Case, read: Callable[[Redis, psutil.Process], float] = cpu_ms) -> dict[str, float]:
    """Submit a backlog of loose jobs and work it off, as a busy worker does: each call finishes and claims."""
    with fresh_redis() as (url, process), connect(url) as client:
        meter, steps, options = Meter(client, partial(read, client, process)), itertools.count(1), _options(case)
        consumer.join("w", next(steps), hold_seconds=600, settings=_SETTINGS).run(client)
        jobs = [_job(number, case) for number in range(case.jobs)]
        for start in range(0, case.jobs, case.at_once):
            meter.run(producer.enqueue(jobs[start : start + case.at_once]), case.jobs)
        claim, answered = claiming.claim("w", next(steps), **options).run(client), 0
        while claim and claim.leases:
            answered += len(claim.leases)
            claim = meter.run(claiming.finish_and_claim(_finish(next(steps), claim), **options), case.jobs).claim
        if answered != case.jobs:
            raise SystemExit(f"Only {answered:,} of {case.jobs:,} jobs were claimed")
    return meter.spent


def commands_of_an_empty_claim() -> float:
    """Count those of a worker that has been idle for a while."""
    with fresh_redis() as (url, process), connect(url) as client:
        meter, options = Meter(client, partial(commands, client, process)), _options(Case())
        consumer.join("w", 1, hold_seconds=600, settings=_SETTINGS).run(client)
        claiming.claim("w", 2, **options).run(client)
        meter.run(claiming.claim("w", 3, **options))
    return meter.spent["claim"]


def main() -> None:
    print("| For a job | Enqueue, ms | Finish and claim, ms | All, ms | Commands |\n|---|---|---|---|---|")
    for name, rounds in in_turns(_ROUNDS, {name: partial(measure, case) for name, case in CASES.items()}).items():
        medians = [statistics.median(each[script] for each in rounds) for script in rounds[0]]
        count = sum(measure(CASES[name], commands).values())
        print(f"| {name} |", *(f"{ms:.3f} |" for ms in (*medians, sum(medians))), f"{count:.1f} |")


if __name__ == "__main__":
    main()
