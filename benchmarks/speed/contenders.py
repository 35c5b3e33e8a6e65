"""How each queue's producer and worker are started."""

import json
import subprocess
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.peers.work import IN_FLIGHT
from benchmarks.rig import Rig, environment_with, running
from forebay.local.process import free_port

PEERS_PYTHON = str(Path(__file__).parents[2] / ".venv-peers/bin/python")


class Contender(NamedTuple):
    name: str
    jobs: int
    """Enough for several seconds of steady work."""
    python: str
    producer: str
    worker: str

    def ask(self, rig: Rig, command: str, argument: object) -> Any:
        order, environment = json.dumps([command, argument]), environment_with(variables_of(rig))
        program = [self.python, "-m", *self.producer.split()]
        return json.loads(subprocess.check_output(program, input=order, env=environment, text=True))

    def start(self, rig: Rig, *flags: str, **variables: str) -> AbstractContextManager[psutil.Process]:
        return running([self.python, "-m", *self.worker.split(), *flags], variables_of(rig) | variables)


def variables_of(rig: Rig) -> dict[str, str]:
    return {
        "BENCH_REDIS_URL": rig.redis_url,
        "BENCH_SERVER_URL": rig.server_url,
        "FOREBAY_REDIS_URL": rig.redis_url,
        "FOREBAY_SERVERS": rig.server_url,
        "FOREBAY_METRICS_PORT": str(free_port()),
    }


FOREBAY = Contender("Forebay", 10_000, sys.executable, "benchmarks.speed.on_forebay bulk", "forebay worker")
ONE_BY_ONE = FOREBAY._replace(name="Forebay, a loop of `delay`", producer="benchmarks.speed.on_forebay")
TASKIQ = Contender(
    "Taskiq",
    6_000,
    PEERS_PYTHON,
    "benchmarks.peers.on_taskiq",
    f"taskiq worker benchmarks.peers.on_taskiq:broker --workers 1 --max-async-tasks {IN_FLIGHT} --log-level WARNING",
)
BARE_TASKIQ = TASKIQ._replace(name="Taskiq without httpx", producer=f"{TASKIQ.producer} bare")
DRAMATIQ = Contender(
    "Dramatiq",
    4_000,
    PEERS_PYTHON,
    "benchmarks.peers.on_dramatiq",
    f"dramatiq benchmarks.peers.on_dramatiq --processes 1 --threads {IN_FLIGHT}",
)
CELERY = Contender(
    "Plain Celery",
    1_500,
    PEERS_PYTHON,
    "benchmarks.peers.on_celery",
    "celery -A benchmarks.peers.on_celery worker --concurrency 16",
)
