"""The thread on which a worker tends the batches, makes their forecasts, and takes over the jobs of format 1."""

import threading
import time
from collections.abc import Callable

from forebay.errors import ScriptFailed
from forebay.queue import consumer
from forebay.queue.batches.controls import tend
from forebay.queue.batches.forecasts import Forecaster
from forebay.queue.connection import REDIS_ERRORS, Redis, connect
from forebay.session.heartbeat import MOST_SCRIPT_FAILURES

_IDLE_SECONDS, _PLANNING_SECONDS, _TAKING_OVER_SECONDS = 1, 0.5, 0.1
_MOST_BUSY = 1 / 20
"""The share of the time that forecasts may take, which matters with thousands of open batches."""
_PLANNER_SECONDS = 5


class Upkeep(threading.Thread):
    def __init__(self, redis_url: str, worker: str, on_crash: Callable[[BaseException], None]) -> None:
        super().__init__(name="forebay-upkeep", daemon=True)
        self._url = redis_url
        self._worker = worker
        self._on_crash = on_crash
        self._is_stopping = threading.Event()
        self._forecaster: Forecaster | None = None
        self._plan_at = 0.0

    def stop(self) -> None:
        self._is_stopping.set()

    def run(self) -> None:
        try:
            with connect(self._url) as client:
                self._keep_up(client)
        except Exception as error:
            self._on_crash(error)

    def _keep_up(self, client: Redis) -> None:
        script_failures, wait = 0, 0.0
        while not self._is_stopping.wait(wait):
            try:
                wait, script_failures = min(self._take_over(client), self._tend(client)), 0
            except ScriptFailed:
                wait, script_failures = _IDLE_SECONDS, script_failures + 1
                if script_failures == MOST_SCRIPT_FAILURES:
                    raise
            except REDIS_ERRORS:
                # The dispatcher reports the outage.
                wait = _IDLE_SECONDS

    def _take_over(self, client: Redis) -> float:
        """Move some old jobs, and return the seconds until the next look."""
        moved = consumer.take_over().run(client)
        return _IDLE_SECONDS if moved is None else 0 if moved else _TAKING_OVER_SECONDS

    def _tend(self, client: Redis) -> float:
        """Tend the batches, and return the seconds until the next look."""
        has_more, is_planner = tend(self._worker, _PLANNER_SECONDS).run(client)
        self._forecaster = (self._forecaster or Forecaster()) if is_planner else None
        if self._forecaster and (started := time.monotonic()) >= self._plan_at:
            self._forecaster.update(client)
            self._plan_at = started + max((time.monotonic() - started) / _MOST_BUSY, _PLANNING_SECONDS)
        return 0 if has_more else _PLANNING_SECONDS if is_planner else _IDLE_SECONDS
