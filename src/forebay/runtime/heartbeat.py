"""Renewing this worker's leases, and returning those of workers that have died."""

import threading

from forebay.queue import calls
from forebay.queue.connection import RECONNECT_SECONDS, TROUBLE, connect
from forebay.settings import Settings

_RENEWALS_A_LEASE = 4
_CLOCK_GRAIN_SECONDS = 0.005


def hold_seconds(settings: Settings) -> float:
    """A little under the lease, so that a dead worker's jobs are back in the queue by the time it is over."""
    return settings.lease_seconds - min(settings.lease_seconds / 10, 1)


class Heartbeat(threading.Thread):
    """A thread of its own: Celery's timers stop during a shutdown, and a task can block the job loop."""

    def __init__(self, settings: Settings, worker: str) -> None:
        super().__init__(name="forebay-heartbeat", daemon=True)
        self._settings = settings
        self._worker = worker
        self._is_stopping = threading.Event()

    def stop(self) -> None:
        self._is_stopping.set()

    def run(self) -> None:
        hold = hold_seconds(self._settings)
        wait = 0.0
        with connect(self._settings.shared_redis_url) as client:
            while not self._is_stopping.wait(wait):
                try:
                    next_lapse = calls.renew(self._worker, hold).run(client)
                except TROUBLE:
                    # The dispatcher reports the outage.
                    next_lapse = RECONNECT_SECONDS
                wait = min(hold / _RENEWALS_A_LEASE, hold if next_lapse is None else next_lapse + _CLOCK_GRAIN_SECONDS)
