"""Large jobs, replies and bodies at the default settings, each beside the same system without them.

It exits 1 if a target is missed. Name cases as arguments to run only those.
"""

import json
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import httpx
import psutil
import redis

from benchmarks.rig import Rig, family, fresh_rig, peak_mib, running, wait_until
from forebay import create_app
from forebay.local.process import free_port

MIB = 2**20
_FOREBAY = [sys.executable, "-m", "forebay"]
_VECTORS = {"dimensions": 2048}
_INPUTS = ["a"] * 32
"""With those dimensions, a reply of 0.7 MB."""


class Figure(NamedTuple):
    name: str
    value: float
    beside: float
    is_met: bool


def _settings(rig: Rig) -> dict[str, str]:
    return {"FOREBAY_REDIS_URL": rig.redis_url, "FOREBAY_SERVERS": rig.server_url}


@contextmanager
def _worker(rig: Rig) -> Iterator[tuple[psutil.Process, Any]]:
    with running([*_FOREBAY, "worker"], _settings(rig)) as worker, create_app(redis_url=rig.redis_url) as app:
        app.tasks["forebay.chat"].delay("first").get(timeout=60)
        yield worker, app.tasks


@contextmanager
def _gateway(rig: Rig, folder: str) -> Iterator[tuple[psutil.Process, int]]:
    port = free_port()
    variables = _settings(rig) | {"FOREBAY_GATEWAY__FILES_URL": folder}
    with running([*_FOREBAY, "gateway", "--port", str(port)], variables) as gateway:
        wait_until(lambda: rig.http.get(f"http://127.0.0.1:{port}/v1/models"), "the gateway")
        yield gateway, port


def _urgent_seconds(tasks: Any) -> float:
    times = []
    for _ in range(15):
        started = time.monotonic()
        tasks["forebay.chat"].delay("urgent", lane="critical").get(timeout=120)
        times.append(time.monotonic() - started)
        time.sleep(0.1)
    return statistics.median(times)


def images() -> Figure:
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 4 * MIB}}
    with fresh_rig(3) as rig:
        with create_app(redis_url=rig.redis_url) as app:
            jobs = app.tasks["forebay.chat"].delay_many([[{"role": "user", "content": [image]}]] * 150)
        with running([*_FOREBAY, "worker"], _settings(rig)) as worker:
            for job in jobs:
                job.get(timeout=300)
            peak = peak_mib(worker)
        with _worker(rig) as (worker, _):
            return Figure("Worker's MiB with 150 images of 3 MiB; with none", peak, peak_mib(worker), peak < 600)


def sequences() -> Figure:
    with fresh_rig(0) as rig, _worker(rig) as (_, tasks):
        rig.set_options(slots=64, token_seconds=0.01, output_tokens=16)
        idle = _urgent_seconds(tasks)
        tasks["forebay.complete"].delay_many([["a"] * 64] * 300, min_tokens=50)
        time.sleep(10)
        busy = _urgent_seconds(tasks)
    # One such job fills the server, so a critical one can wait for its half second.
    return Figure("A critical job's seconds beside jobs of 64 prompts; alone", busy, idle, busy < idle + 1)


def replies() -> Figure:
    with fresh_rig(0.05) as rig, _worker(rig) as (_, tasks):
        idle = _urgent_seconds(tasks)
        rig.set_options(**_VECTORS)
        backlog = tasks["forebay.embed"].delay_many([_INPUTS] * 3000)
        backlog[500].get(timeout=120)
        busy = _urgent_seconds(tasks)
        if backlog[-1].ready():
            raise SystemExit("The backlog ended before the critical jobs did, so their times say nothing")
    return Figure("A critical job's seconds beside replies of 0.7 MB; alone", busy, idle, busy < 10 * idle)


def results() -> Figure:
    with fresh_rig(0.05) as rig, redis.Redis.from_url(rig.redis_url) as client:
        client.config_set("maxmemory", 32 * MIB)
        rig.set_options(dimensions=8192)
        with _worker(rig) as (_, tasks):
            tasks["forebay.embed"].delay_many(["a"] * 3125)
            time.sleep(30)
            peak = client.info("memory")["used_memory_peak"] / MIB
            tasks["forebay.chat"].delay("urgent", lane="critical", tenant="other").get(timeout=60)
    return Figure("Redis's MiB under 3,125 unread embeddings; its maxmemory", peak, 32, peak < 1.25 * 32)


def bodies() -> Figure:
    with fresh_rig(0) as rig, tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        gateway, port = stack.enter_context(_gateway(rig, folder))
        idle = peak_mib(gateway)
        head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-length: {30 * MIB}\r\n\r\n"
        for _ in range(40):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=0.3))
            with suppress(OSError):
                connection.sendall(head.encode() + b" " * (30 * MIB - 1))
        peak = peak_mib(gateway)
    return Figure("Gateway's MiB with 40 stalled bodies of 30 MiB; with none", peak, idle, peak < idle + 300)


def resume() -> Figure:
    resumed, unbroken = _feeding_mib(is_restarted=True), _feeding_mib(is_restarted=False)
    return Figure("Gateway's MiB resuming 800 rows of 0.7 MB; unbroken", resumed, unbroken, resumed < 1.5 * unbroken)


def _feeding_mib(*, is_restarted: bool) -> float:
    row = {"method": "POST", "url": "/v1/embeddings"}
    # Equal rows would be one job.
    rows = (row | {"custom_id": name, "body": {"input": [name, *_INPUTS[1:]]}} for name in map(str, range(800)))
    content = "".join(json.dumps(each) + "\n" for each in rows).encode()
    with fresh_rig(0) as rig, tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        client = stack.enter_context(redis.Redis.from_url(rig.redis_url))
        first = stack.enter_context(ExitStack())
        gateway, port = first.enter_context(_gateway(rig, folder))
        rig.set_options(**_VECTORS)
        file = rig.http.post(f"http://127.0.0.1:{port}/v1/files", data={"purpose": "batch"}, files={"file": content})
        asked = {"input_file_id": file.json()["id"], "endpoint": row["url"], "completion_window": "24h"}
        batch = rig.http.post(f"http://127.0.0.1:{port}/v1/batches", json=asked).json()["id"]
        wait_until(lambda: client.hget("forebay:v1:totals", "accepted") == b"800", "the rows")
        if is_restarted:
            first.close()
        stack.enter_context(running([*_FOREBAY, "worker"], _settings(rig)))
        wait_until(lambda: client.hget("forebay:v1:totals", "success") == b"800", "the answers")
        if is_restarted:
            gateway, port = stack.enter_context(_gateway(rig, folder))
        url = f"http://127.0.0.1:{port}/v1/batches/{batch}"
        wait_until(lambda: httpx.get(url, trust_env=False).json()["status"] == "completed", "the batch")
        return sum(map(peak_mib, family(gateway)))


_CASES: list[Callable[[], Figure]] = [images, sequences, replies, results, bodies, resume]


def main() -> None:
    is_all_met = True
    for case in _CASES:
        if case.__name__ in sys.argv or len(sys.argv) == 1:
            name, value, beside, is_met = case()
            print(
                f"{name}: {value:.3g}; {beside:.3g}. Ratio {value / beside:.2f}{'' if is_met else ', MISSED'}",
                flush=True,
            )
            is_all_met &= is_met
    sys.exit(not is_all_met)


if __name__ == "__main__":
    main()
