"""The callers: they submit jobs, wait for some, listen to all, and write down all that they see.

Arguments: the module with the app, Redis's URL, and the log's path. Each line of standard input says how many jobs
may be out by now. When it ends, every outcome is read one last time.
"""

import importlib
import json
import queue
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

import redis
from celery.exceptions import TimeoutError as CeleryTimeoutError

from benchmarks.chaos.checker import has_callback
from benchmarks.chaos.traffic import request_of

_RESULT_PREFIX = "celery-task-meta-"
_WAITED_FOR_ONE_IN = 20
_LONGEST_WAIT_SECONDS = 60


class Callers:
    def __init__(self, system: Any, redis_url: str, log: TextIO) -> None:
        self._system = system
        self._redis = redis.Redis.from_url(redis_url)
        self._log = log
        self._lock = threading.Lock()
        self._to_wait_for: queue.SimpleQueue[tuple[str, float]] = queue.SimpleQueue()
        self.accepted = 0
        for work in (self._listen, self._wait):
            threading.Thread(target=work, daemon=True).start()

    def submit(self) -> None:
        """A submit that raised is not accepted, and is made again under the same id, as a careful caller would."""
        job_id = f"job-{self.accepted}"
        app = self._system.app
        task = app.tasks["own" if self.accepted % 10 == 5 else self._system.CHAT]
        link = app.tasks["callback"].s(job_id) if has_callback(job_id) else None
        while True:
            try:
                task.apply_async([request_of(job_id)], task_id=job_id, link=link)
                break
            except Exception:
                time.sleep(0.1)
        self._write("accepted", job_id)
        if self.accepted % _WAITED_FOR_ONE_IN == 0:
            self._to_wait_for.put((job_id, time.monotonic() + _LONGEST_WAIT_SECONDS))
        self.accepted += 1

    def read_all(self) -> None:
        for start in range(0, self.accepted, 1000):
            job_ids = [f"job-{number}" for number in range(start, min(start + 1000, self.accepted))]
            for payload in self._redis.mget(_RESULT_PREFIX + job_id for job_id in job_ids):
                if payload:
                    self._saw("final", payload)

    def _listen(self) -> None:
        """Hears what any caller that waited at that moment would have been told."""
        while True:
            with suppress(redis.RedisError), self._redis.pubsub(ignore_subscribe_messages=True) as pubsub:
                pubsub.psubscribe(f"{_RESULT_PREFIX}job-*")
                for message in pubsub.listen():
                    self._saw("heard", message["data"])
            time.sleep(0.05)

    def _wait(self) -> None:
        while True:
            job_id, deadline = self._to_wait_for.get()
            job = self._system.app.AsyncResult(job_id)
            try:
                result = job.get(timeout=max(deadline - time.monotonic(), 1), propagate=False)
                self._outcome("got", job_id, job.state, result)
            except CeleryTimeoutError:
                continue
            except Exception as error:
                self._write("raised", job_id, type(error).__name__)

    def _saw(self, how: str, payload: bytes | str) -> None:
        meta = json.loads(payload)
        self._outcome(how, meta["task_id"], meta["status"], meta["result"])

    def _outcome(self, how: str, job_id: str, status: str, result: Any) -> None:
        if status in ("SUCCESS", "FAILURE", "REVOKED"):
            self._write(how, job_id, status, result["id"] if status == "SUCCESS" else "-")

    def _write(self, *words: str) -> None:
        with self._lock:
            self._log.write(" ".join(words) + "\n")


if __name__ == "__main__":
    # Left open, since the listening threads run until the process ends.
    callers = Callers(importlib.import_module(sys.argv[1]), sys.argv[2], Path(sys.argv[3]).open("w", buffering=1))  # noqa: SIM115
    for line in sys.stdin:
        while callers.accepted < int(line):
            callers.submit()
    callers.read_all()
