"""One system through one plan of faults."""

import asyncio
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import redis

from benchmarks.chaos.checker import BatchVerdict, Verdict, has_callback, judge, judge_batches
from benchmarks.chaos.faults import LEASE_SECONDS, REPLICAS, WORKERS, Fault, Victim
from benchmarks.chaos.traffic import TIMEOUT_SECONDS
from forebay.local.process import free_port
from forebay.local.redis import find_redis

CONCURRENCY = {"forebay": 64, "celery": 8}
_BACKLOG = 1500
_LOOK_SECONDS = 0.02
_SETTLE_SECONDS = 2 * LEASE_SECONDS


class Result(NamedTuple):
    verdict: Verdict
    batches: BatchVerdict | None
    crashes: int
    seconds: float


class _Progress:
    """Follows the server's log, to pace the callers and the faults."""

    def __init__(self, path: Path) -> None:
        path.touch()
        self._file = path.open("rb")
        self._torn = b""
        self.answered: set[bytes] = set()
        self.called_back: set[bytes] = set()
        self.moved_at = time.monotonic()
        self._starts: Counter[bytes] = Counter()

    @property
    def is_repeating_a_long_answer(self) -> bool:
        return any(count > 1 for count in self._starts.values())

    def read(self) -> None:
        *lines, self._torn = (self._torn + self._file.read()).split(b"\n")
        for _, prompt, *rest in map(bytes.split, lines):
            if prompt == b"callback":
                self.called_back.add(rest[0])
            elif prompt.startswith(b"job-"):
                self.answered.add(prompt)
                self._starts.pop(prompt, None)
            elif prompt == b"started":
                self._starts[rest[0]] += 1
            else:
                continue
            self.moved_at = time.monotonic()

    def close(self) -> None:
        self._file.close()


def run(system: str, jobs: int, faults: Sequence[Fault], folder: Path, patience_seconds: float, seed: int) -> Result:
    """A job counts as lost when the server has seen no work for `patience_seconds`."""
    module = f"benchmarks.chaos.on_{system}"
    redis_port, *server_ports = _free_ports(1 + REPLICAS)
    replicas = [f"http://127.0.0.1:{port}" for port in server_ports]
    redis_url = f"redis://127.0.0.1:{redis_port}/0"
    variables = _variables(redis_url, ",".join(replicas), folder)
    callers_log, server_log = folder / "callers.seen", folder / "server.seen"
    commands = {
        "redis": [asyncio.run(find_redis()), "--bind", "127.0.0.1", "--port", redis_port, "--dir", str(folder)],
        "server": [sys.executable, "-m", "benchmarks.chaos.server", str(server_log), *server_ports],
    }
    commands["redis"] += ["--save", "", "--appendonly", "yes", "--appendfsync", "always"]
    worker = [sys.executable, "-m", "celery", "-A", module, "worker", "--concurrency", str(CONCURRENCY[system])]
    commands |= {f"worker{number}": [*worker, "-n", f"worker{number}"] for number in range(WORKERS)}

    started = time.monotonic()
    with ExitStack() as stack:
        progress = stack.enter_context(closing(_Progress(server_log)))
        victims = {
            name: stack.enter_context(closing(Victim(command, variables, folder / f"{name}.log")))
            for name, command in commands.items()
        }
        caller = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.chaos.caller", module, redis_url, str(callers_log)],
            env=variables,
            stdin=subprocess.PIPE,
            stderr=stack.enter_context((folder / "callers.log").open("w")),
            bufsize=0,
        )
        stack.enter_context(caller)
        stack.callback(caller.kill)
        operator = stack.enter_context(_operator(redis_url, variables, folder, seed)) if system == "forebay" else None
        allowed = 0

        def work_until(is_time: Callable[[], bool], most_jobs: int) -> None:
            nonlocal allowed
            while not is_time():
                progress.read()
                for victim in victims.values():
                    victim.supervise()
                if (limit := min(len(progress.answered) + _BACKLOG, most_jobs, jobs)) > allowed and caller.stdin:
                    allowed = limit
                    caller.stdin.write(b"%d\n" % allowed)
                time.sleep(_LOOK_SECONDS)

        def is_quiet_for(seconds: float) -> bool:
            return time.monotonic() - progress.moved_at > seconds

        def is_due(fault: Fault) -> bool:
            # Faults come so thick that a long answer would often meet four deaths, which fail a job by design.
            has_come = len(progress.answered) >= fault.after_jobs and not progress.is_repeating_a_long_answer
            has_come = has_come or is_quiet_for(patience_seconds)
            return has_come and not victims[fault.target].is_suffering

        for fault in faults:
            work_until(lambda: is_due(fault), fault.after_jobs + _BACKLOG)  # noqa: B023
            victims[fault.target].suffer(fault, redis_url, replicas)
        work_until(lambda: not any(victim.is_suffering for victim in victims.values()), jobs)

        callbacks = sum(has_callback(f"job-{number}") for number in range(jobs))
        progress.moved_at = time.monotonic()
        work_until(
            lambda: (
                is_quiet_for(patience_seconds)
                or (
                    (len(progress.answered), len(progress.called_back)) == (jobs, callbacks)
                    and is_quiet_for(_SETTLE_SECONDS)
                    and _has_every_result(redis_url, jobs)
                )
            ),
            jobs,
        )
        if operator and operator.stdin:
            operator.stdin.close()
            work_until(lambda: operator.poll() is not None, jobs)
            if operator.returncode:
                raise SystemExit(f"The operator crashed:\n{(folder / 'operator.log').read_text()[-2000:]}")
        caller.communicate(b"%d\n" % jobs, timeout=600)
        if caller.returncode:
            raise SystemExit(f"The callers crashed:\n{(folder / 'callers.log').read_text()[-2000:]}")

    with callers_log.open() as callers_saw, server_log.open() as server_saw:
        verdict = judge(callers_saw, server_saw)
    batches = (
        None
        if operator is None
        else judge_batches(*(log.read_text().splitlines() for log in (folder / "operator.seen", server_log)))
    )
    return Result(verdict, batches, sum(victim.crashes for victim in victims.values()), time.monotonic() - started)


@contextmanager
def _operator(redis_url: str, variables: dict[str, str], folder: Path, seed: int) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", "benchmarks.chaos.batches", redis_url, str(folder), str(seed)]
    with (
        (folder / "operator.log").open("w") as log,
        subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()


def _free_ports(count: int) -> list[str]:
    ports: set[str] = set()
    while len(ports) < count:
        ports.add(str(free_port()))
    return list(ports)


def _has_every_result(redis_url: str, jobs: int) -> bool:
    """Only to end the wait early. An answer may have died with its worker, and its job be yet to run again."""
    with redis.Redis.from_url(redis_url) as client, suppress(redis.ConnectionError):
        starts = range(0, jobs, 1000)
        keys = ([f"celery-task-meta-job-{number}" for number in range(at, min(at + 1000, jobs))] for at in starts)
        return all(stored and b"RETRY" not in stored[:24] for part in keys for stored in client.mget(part))
    return False


def _variables(redis_url: str, server_urls: str, folder: Path) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("FOREBAY_", "CELERY_"))}
    return inherited | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), inherited.get("PYTHONPATH")])),
        "PEER_REDIS_URL": redis_url,
        "PEER_SERVER_URLS": server_urls,
        "FOREBAY_REDIS_URL": redis_url,
        "XDG_DATA_HOME": str(folder),
        "FOREBAY_SERVERS": server_urls,
        # Shortened so that a hundred faults take minutes. Retries keep their number.
        "FOREBAY_LEASE_SECONDS": str(LEASE_SECONDS),
        "FOREBAY_REQUEST_TIMEOUT_SECONDS": str(TIMEOUT_SECONDS),
        "FOREBAY_DRAIN_SECONDS": "2",
        "FOREBAY_BREAKER__RESET_SECONDS": "0.5",
        "FOREBAY_RETRY__WAITS": "0.5,1,2",
        "FOREBAY_STARTUP_WAIT_SECONDS": "inf",
    }
