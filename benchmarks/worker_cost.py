"""What a job costs a worker, beside plain Celery. Exits 1 if a target is missed.

python -m benchmarks.worker_cost [--rounds N]
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import redis
from celery import Celery

from benchmarks.rig import Rig, cpu_seconds, family, fresh_rig, running, wait_until
from forebay import create_app

REPLY_SECONDS = 0.05
MOST_CPU_RATIO = 0.5
HELD_REQUESTS = 1000
MOST_MIB = 200

_WORDS = "the quick brown fox jumps over a lazy dog " * 24


class Contender(NamedTuple):
    name: str
    jobs: int
    """Enough for several seconds of steady work."""
    submit: Callable[[Rig, int], list[str]]
    start: Callable[[Rig], AbstractContextManager[psutil.Process]]


class Round(NamedTuple):
    worker_ms: float
    redis_ms: float
    jobs_a_second: float
    mib: float


def _send_all(app: Any, task: str, count: int) -> list[str]:
    with app:
        bodies = (
            {"model": "simulator", "messages": [{"role": "user", "content": f"{n} {_WORDS}"}]} for n in range(count)
        )
        return [app.send_task(task, [body]).id for body in bodies]


def _submit_to_forebay(rig: Rig, count: int) -> list[str]:
    return _send_all(create_app(redis_url=rig.redis_url), "forebay.chat", count)


def _submit_to_plain(rig: Rig, count: int) -> list[str]:
    return _send_all(Celery(broker=rig.redis_url), "plain.chat", count)


def _start_forebay(rig: Rig, concurrency: int = 256, **variables: str) -> AbstractContextManager[psutil.Process]:
    flags = ["--concurrency", str(concurrency), "--redis-url", rig.redis_url, "--server", rig.server_url]
    return running([sys.executable, "-m", "forebay", "worker", *flags], variables)


def _start_plain(rig: Rig) -> AbstractContextManager[psutil.Process]:
    command = [sys.executable, "-m", "celery", "-A", "benchmarks.plain_celery", "worker", "--concurrency", "16"]
    return running(command, {"PEER_REDIS_URL": rig.redis_url, "PEER_SERVER_URL": rig.server_url})


FOREBAY = Contender("Forebay, concurrency 256", 10_000, _submit_to_forebay, _start_forebay)
PLAIN = Contender("Plain Celery, 16 prefork", 2_500, _submit_to_plain, _start_plain)


def measure(contender: Contender) -> Round:
    """Work off a backlog, and time the middle of it: start-up and the last stragglers are left out."""
    with fresh_rig(REPLY_SECONDS) as rig:
        job_ids = contender.submit(rig, contender.jobs)
        with contender.start(rig) as worker:

            def sample_at(share: float) -> tuple[float, float, float, float]:
                wait_until(lambda: rig.server_state()["requests"] >= share * contender.jobs, contender.name)
                done = rig.server_state()["requests"]
                return done, cpu_seconds(worker), cpu_seconds(rig.redis_process), time.monotonic()

            first, last = sample_at(0.15), sample_at(0.9)
            # Proportional, so that pages which forked processes share count once.
            mib = sum(member.memory_full_info().pss for member in family(worker)) / 2**20
            _check_answers(rig, job_ids)
    jobs, worker_cpu, redis_cpu, seconds = (after - before for before, after in zip(first, last, strict=True))
    return Round(1000 * worker_cpu / jobs, 1000 * redis_cpu / jobs, jobs / seconds, mib)


def measure_memory() -> tuple[int, float]:
    """The most requests that the server saw open at once, and the worker's peak resident MiB from start to end."""
    with fresh_rig(REPLY_SECONDS) as rig:
        job_ids = _submit_to_forebay(rig, 5 * HELD_REQUESTS)
        rig.set_fault("hang")
        # Admission would not send more to a server that answers nothing.
        with _start_forebay(rig, HELD_REQUESTS, FOREBAY_ADMISSION__FIND_LIMIT="false") as worker:
            wait_until(lambda: rig.server_state()["in_flight"] >= HELD_REQUESTS, f"{HELD_REQUESTS} open requests")
            rig.set_fault("none")
            _check_answers(rig, job_ids)
            with Path(f"/proc/{worker.pid}/status").open() as status:
                peak_kib = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
        return rig.server_state()["peak_in_flight"], peak_kib / 1024


def _check_answers(rig: Rig, job_ids: list[str]) -> None:
    """A figure counts only if every job has its own answer stored."""
    keys = [f"celery-task-meta-{job_id}" for job_id in job_ids]
    with redis.Redis.from_url(rig.redis_url) as client:
        wait_until(lambda: client.exists(*keys[-500:]) == 500 and client.exists(*keys) == len(keys), "all results")
        for number, stored in enumerate(client.mget(keys)):
            meta = json.loads(stored or "")
            if meta["status"] != "SUCCESS" or meta["result"]["choices"][0]["message"]["content"].split()[1] != str(
                number
            ):
                raise SystemExit(f"Job {number} has a wrong result: {meta}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds: dict[Contender, list[Round]] = {FOREBAY: [], PLAIN: []}
    for number in range(parser.parse_args().rounds):
        for contender in (FOREBAY, PLAIN) if number % 2 else (PLAIN, FOREBAY):
            rounds[contender].append(measure(contender))

    print(f"{'Medians':26}{'worker CPU, ms a job':>26}{'Redis CPU, ms':>15}{'jobs/s':>8}{'MiB':>6}")
    medians = {}
    for contender, results in rounds.items():
        median = medians[contender] = Round(*map(statistics.median, zip(*results, strict=True)))
        spread = f"{median.worker_ms:.2f} ({min(results).worker_ms:.2f} to {max(results).worker_ms:.2f})"
        print(f"{contender.name:26}{spread:>26}{median.redis_ms:15.3f}{median.jobs_a_second:8.0f}{median.mib:6.0f}")

    ratio = medians[FOREBAY].worker_ms / medians[PLAIN].worker_ms
    in_flight, mib = measure_memory()
    print(f"Worker CPU for a job: {ratio:.2f} of plain Celery's (target: at most {MOST_CPU_RATIO})")
    print(f"One worker with {in_flight:,} requests in flight: {mib:.0f} MiB at its peak (target: under {MOST_MIB})")
    sys.exit(0 if ratio <= MOST_CPU_RATIO and mib < MOST_MIB else 1)


if __name__ == "__main__":
    main()
