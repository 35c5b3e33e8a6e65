"""A Redis, a simulated server and a worker, each in its own process."""

import asyncio
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil
import redis

from forebay.local.process import free_port
from forebay.local.redis import find_redis

_PATIENCE_SECONDS = 300


def environment_with(variables: Mapping[str, str]) -> dict[str, str]:
    own = {name: value for name, value in os.environ.items() if not name.startswith(("FOREBAY_", "CELERY_"))}
    return own | dict(variables)


@contextmanager
def running(command: Sequence[str], variables: Mapping[str, str] | None = None) -> Iterator[psutil.Process]:
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(command, env=environment_with(variables or {}), stdout=quiet, stderr=quiet)
    watched = psutil.Process(process.pid)
    try:
        yield watched
    finally:
        for member in family(watched):
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def family(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def cpu_seconds(process: psutil.Process) -> float:
    """User and system time, of all threads and children."""
    return sum(sum(member.cpu_times()[:2]) for member in family(process))


def peak_mib(process: psutil.Process) -> float:
    """The kernel's own high-water mark, which no sample can miss."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split(maxsplit=1)[0]) / 1024 if "VmHWM:" in status else 0


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError, redis.ConnectionError):
            if condition():
                return
        time.sleep(0.05)
    raise SystemExit(f"Gave up waiting for {what}")


@dataclass
class Rig:
    redis_url: str
    redis_process: psutil.Process
    server_url: str
    http: httpx.Client

    def server_state(self) -> dict[str, Any]:
        return dict(self.http.get(f"{self.server_url}/simulator").json())

    def set_options(self, **options: object) -> None:
        self.http.post(f"{self.server_url}/simulator", json=options).raise_for_status()


@contextmanager
def fresh_rig(reply_seconds: float) -> Iterator[Rig]:
    flags = ("--slots", "4096", "--first-token-seconds", str(reply_seconds), "--token-seconds", "0")
    with fresh_redis() as (url, process), simulated_server(*flags) as server, httpx.Client(trust_env=False) as http:
        yield Rig(url, process, server, http)


@contextmanager
def fresh_redis() -> Iterator[tuple[str, psutil.Process]]:
    port = free_port()
    url = f"redis://127.0.0.1:{port}/0"
    with running([asyncio.run(find_redis()), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]) as process:
        with redis.Redis.from_url(url) as client:
            wait_until(client.ping, "Redis")
        yield url, process


@contextmanager
def simulated_server(*flags: str) -> Iterator[str]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with running([sys.executable, "-m", "forebay", "simulate", "--port", str(port), *flags]):
        wait_until(lambda: httpx.get(f"{url}/health", trust_env=False), "the simulator")
        yield url


@contextmanager
def simulated_servers(count: int, **options: object) -> Iterator[list[str]]:
    ports: set[int] = set()
    while len(ports) < count:
        ports.add(free_port())
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    with running([sys.executable, "-m", "benchmarks.many_servers", json.dumps(options), *map(str, ports)]):
        wait_until(lambda: httpx.get(f"{urls[-1]}/health", trust_env=False), "the simulators")
        yield urls
