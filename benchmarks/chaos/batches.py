"""An operator, who runs batches of each kind through the faults, controls them at random, and writes down what it sees.

Arguments: Redis's URL, a folder, and the seed. It also kills and freezes its own gateway and `forebay run`.
It starts new batches until its standard input ends.
"""

import json
import os
import random
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, TextIO, TypeVar

import httpx

from benchmarks.chaos.faults import LEASE_SECONDS
from benchmarks.chaos.traffic import request_of
from forebay import create_app
from forebay.errors import RedisUnreachable
from forebay.local.process import free_port
from forebay.queue.batches.controls import Action, Refused, control
from forebay.queue.batches.records import BatchRecord, find_batch
from forebay.queue.connection import REDIS_ERRORS, connect
from forebay.settings import LANES

T = TypeVar("T")

_ROWS, _STEPS = 500, 8
_PATIENCE_SECONDS = 180
_FOREBAY = (sys.executable, "-m", "forebay")


def _patiently(attempt: Callable[[], T | None]) -> T:
    """Repeat an attempt until it gives something, as a careful caller would through an outage."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(*REDIS_ERRORS, RedisUnreachable, httpx.HTTPError):
            if (result := attempt()) is not None:
                return result
        time.sleep(0.1)
    raise TimeoutError


class Operator:
    def __init__(self, redis_url: str, folder: Path, seed: int, log: TextIO) -> None:
        self._client, self._folder, self._log = connect(redis_url), folder, log
        self._chat = create_app("operator").tasks["forebay.chat"]
        self._chance = random.Random(seed)
        self._port = free_port()
        self._http = httpx.Client(base_url=f"http://127.0.0.1:{self._port}", trust_env=False, timeout=20)
        self._processes: dict[str, tuple[list[str], subprocess.Popen[bytes]]] = {}

    def round(self, number: int) -> None:
        names = [f"{kind}{number}" for kind in ("many", "upload", "run")]
        self._keep_running("gateway", "gateway", "--port", str(self._port))
        for name, start in zip(names, (self._send, self._upload, self._run), strict=True):
            self._write("batch", name, _ROWS)
            start(name)
            self._record(name)
        for _ in range(_STEPS):
            name = self._chance.choice(names)
            self._chance.choices([self._pause, self._move, self._cancel, self._harm], [4, 4, 1, 2])[0](name)
            time.sleep(self._chance.uniform(0, 0.3))
        for name in names:
            self._control(name, "set", lane="default")
        for name in names:
            self._collect(name)

    def close(self) -> None:
        for _, process in self._processes.values():
            process.kill()

    def _send(self, name: str) -> None:
        prompts = list(_prompts(name))
        requests = list(map(request_of, prompts))
        _patiently(lambda: self._chat.delay_many(requests, keys=prompts, batch_name=name, lane="batch"))

    def _upload(self, name: str) -> None:
        content = "".join(json.dumps({"custom_id": each, "body": request_of(each)}) + "\n" for each in _prompts(name))
        form: dict[str, Any] = {"files": {"file": (name, content.encode())}, "data": {"purpose": "batch"}}
        asked = {
            "input_file_id": self._ask("POST", "/v1/files", **form).json()["id"],
            "endpoint": "/v1/chat/completions",
        }
        self._ask("POST", "/v1/batches", json=asked, headers={"idempotency-key": name})

    def _run(self, name: str) -> None:
        lines = (json.dumps({"custom_id": each, "body": request_of(each)}) + "\n" for each in _prompts(name))
        (self._folder / f"{name}.in.jsonl").write_text("".join(lines))
        self._keep_running("run", "run", f"{name}.in.jsonl", "-o", f"{name}.jsonl", "--name", name, "--keep-going")

    def _pause(self, name: str) -> None:
        if self._control(name, "pause"):
            started = self._record(name)["turns"]
            time.sleep(self._chance.uniform(0.2, 1.5))
            self._write("paused", name, started, len(self._answered_at_the_server(name)))
            self._control(name, "resume")

    def _move(self, name: str) -> None:
        self._control(name, "set", lane=self._chance.choice(LANES[1:]), deadline=self._chance.choice(["20m", "2h"]))

    def _cancel(self, name: str) -> None:
        self._write("cancelled", name)
        self._control(name, "cancel")
        # Started again, its command would take the batch up again.
        if name.startswith("run") and "run" in self._processes:
            self._processes["run"] = [], self._processes["run"][1]

    def _harm(self, _: str) -> None:
        role = self._chance.choice(sorted(self._processes))
        arguments, process = self._processes[role]
        if not arguments or process.poll() is not None:
            return
        self._write("harmed", role)
        if self._chance.random() < 0.5:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        else:
            os.killpg(process.pid, signal.SIGSTOP)
            time.sleep(1.5 * LEASE_SECONDS)
            os.killpg(process.pid, signal.SIGCONT)

    def _collect(self, name: str) -> None:
        try:
            batch = self._record(name, lambda batch: batch.has_ended)
        except TimeoutError:
            return
        if name.startswith("run"):
            self._processes.pop("run")[1].wait(_PATIENCE_SECONDS)
            output = self._folder / f"{name}.jsonl"
            text, batch = output.read_text() if output.exists() else "", self._record(name)
        else:
            text = self._ask("GET", f"/batches/{name}/results").text
        for result in map(json.loads, text.splitlines()):
            prompt = result.get("custom_id") or f"row-{name}-{result['row']}"
            reply = result.get("result") or (result.get("response") or {}).get("body") or {}
            self._write("row", name, prompt, reply.get("id", "-"))
        self._write("ended", name, batch["total"], batch["completed"])

    def _answered_at_the_server(self, name: str) -> set[str]:
        lines = (self._folder / "server.seen").read_text().splitlines()
        return {line.split()[1] for line in lines if f" row-{name}-" in line}

    def _record(self, name: str, condition: Callable[[BatchRecord], bool] = lambda _: True) -> BatchRecord:
        def look() -> BatchRecord | None:
            self._supervise()
            batch = find_batch(self._client, name)
            return batch if batch and condition(batch) else None

        return _patiently(look)

    def _control(self, name: str, action: Action, **terms: Any) -> bool:
        def attempt() -> bool:
            try:
                control(self._client, self._record(name).id, action, **terms)
            except Refused:
                return False
            return True

        return _patiently(attempt)

    def _ask(self, method: str, path: str, **options: Any) -> httpx.Response:
        def attempt() -> httpx.Response:
            self._supervise()
            return self._http.request(method, path, **options).raise_for_status()

        return _patiently(attempt)

    def _keep_running(self, role: str, *arguments: str) -> None:
        if role not in self._processes or self._processes[role][1].poll() is not None:
            with (self._folder / f"{role}.log").open("a") as log:
                process = subprocess.Popen(
                    [*_FOREBAY, *arguments], cwd=self._folder, stdout=log, stderr=log, start_new_session=True
                )
            self._processes[role] = list(arguments), process

    def _supervise(self) -> None:
        """Start again what was killed, or found Redis away at its start."""
        for role, (arguments, process) in list(self._processes.items()):
            if arguments and process.poll() in (-signal.SIGKILL, RedisUnreachable.exit_code):
                self._keep_running(role, *arguments)

    def _write(self, *words: object) -> None:
        print(*words, file=self._log, flush=True)


def _prompts(name: str) -> Iterator[str]:
    return (f"row-{name}-{number}" for number in range(_ROWS))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with (Path(sys.argv[2]) / "operator.seen").open("w") as opened:
        operator = Operator(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), opened)
        try:
            for round_number in count():
                operator.round(round_number)
                if select.select([sys.stdin], [], [], 0)[0]:
                    break
        finally:
            operator.close()
