"""The seeded plan of faults, and the processes that suffer them."""

import os
import random
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import redis

from benchmarks.chaos.server import MODES
from benchmarks.chaos.traffic import TIMEOUT_SECONDS

LEASE_SECONDS = 2
WORKERS = 3
REPLICAS = 3
_DECK = (
    *["kill worker"] * 6,
    *["freeze worker"] * 4,
    *["kill redis"] * 3,
    *["kill server"] * 3,
    *["stop worker", "freeze server", "cut redis", "flush redis"],
    *(f"{mode} server" for mode in MODES),
)


class Fault(NamedTuple):
    after_jobs: int
    kind: str
    target: str
    seconds: float
    replica: int
    """The one that falls ill. A kill or a freeze of the server takes them all."""


def plan(seed: int, jobs: int, count: int) -> list[Fault]:
    """Each fault is tied to progress and not to time, so that a slower system meets it on the same work."""
    chance = random.Random(seed)
    # Even a short run has one of each kind.
    kinds = [*dict.fromkeys(_DECK), *_DECK * (count // len(_DECK) + 1)][:count]
    chance.shuffle(kinds)
    faults = []
    for number, kind in enumerate(kinds):
        verb, target = kind.split()
        after_jobs = int(0.95 * jobs * (number + chance.uniform(0.3, 1)) / count)
        seconds = LEASE_SECONDS * (chance.uniform(1.5, 2.5) if verb == "freeze" else chance.uniform(0.1, 1.5))
        if verb in MODES:
            seconds = TIMEOUT_SECONDS * (chance.uniform(3, 5) if verb == "hang" else chance.uniform(0.5, 1.5))
        victim = f"worker{chance.randrange(WORKERS)}" if target == "worker" else target
        faults.append(Fault(after_jobs, kind, victim, seconds, chance.randrange(REPLICAS)))
    return faults


class Victim:
    """A process group that is started again whenever it is gone, as a supervisor would."""

    def __init__(self, command: Sequence[str], variables: Mapping[str, str], log: Path) -> None:
        self._command = command
        self._variables = variables
        self._log = log
        self._suffering: threading.Thread | None = None
        self.crashes = 0
        """Exits that no fault brought about."""
        self._start()

    @property
    def is_suffering(self) -> bool:
        return self._suffering is not None and self._suffering.is_alive()

    def suffer(self, fault: Fault, redis_url: str, replicas: Sequence[str]) -> None:
        self._suffering = threading.Thread(target=self._suffer, args=(fault, redis_url, replicas))
        self._suffering.start()

    def supervise(self) -> None:
        if not self.is_suffering and self._process.poll() is not None:
            self.crashes += 1
            self._kill()
            self._start()

    def close(self) -> None:
        if self._suffering:
            self._suffering.join()
        self._kill()

    def _suffer(self, fault: Fault, redis_url: str, replicas: Sequence[str]) -> None:
        verb = fault.kind.split()[0]
        if verb in ("cut", "flush"):
            _trouble_redis(verb, redis_url)
        elif verb in MODES:
            _set_mode(replicas[fault.replica], verb)
            time.sleep(fault.seconds)
            _set_mode(replicas[fault.replica], "well")
        elif verb == "freeze":
            self._signal(signal.SIGSTOP)
            time.sleep(fault.seconds)
            self._signal(signal.SIGCONT)
        else:
            if verb == "stop":
                self._process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(30)
            self._kill()
            time.sleep(fault.seconds)
            self._start()

    def _start(self) -> None:
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                self._command, env=self._variables, stdout=log, stderr=log, start_new_session=True
            )

    def _kill(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.wait()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


def _set_mode(url: str, mode: str) -> None:
    # It may still be starting after the fault before this one.
    for _ in range(600):
        with suppress(httpx.TransportError):
            httpx.post(f"{url}/mode", content=mode, trust_env=False).raise_for_status()
            return
        time.sleep(0.1)


def _trouble_redis(verb: str, url: str) -> None:
    with redis.Redis.from_url(url) as client:
        # It may still be loading after the fault before this one.
        for _ in range(600):
            with suppress(redis.ConnectionError):
                if verb == "flush":
                    client.script_flush()
                else:
                    client.client_kill_filter(_type="normal")
                    client.client_kill_filter(_type="pubsub")
                return
            time.sleep(0.1)
