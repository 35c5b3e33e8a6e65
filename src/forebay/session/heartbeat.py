"""The heartbeat, which renews this process's leases, takes back those of dead workers, and sends its report."""

import json
import logging
import threading
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import cast

from forebay.errors import ScriptFailed
from forebay.queue import consumer
from forebay.queue.admin.status_models import RENEWALS_A_LEASE, BreakerState, ServerReport, WorkerReport
from forebay.queue.connection import RECONNECT_SECONDS, REDIS_ERRORS, Redis, connect, server_info
from forebay.queue.records import Need, Rule
from forebay.servers.pool import ServerPool
from forebay.settings import Settings

logger = logging.getLogger(__name__)

MOST_SCRIPT_FAILURES = 3
"""The process exits after this many failed scripts in a row."""
_CLOCK_GRAIN_SECONDS = 0.005

_SHARED = {"model", "models", "request_timeout_seconds", "retry", "admission", "scheduling", "capacity", "dead_letters"}
_MOST_NAMES = 20
_LONGEST_VALUE = 200


def hold_seconds(settings: Settings) -> float:
    """Return how long a renewal holds: a little under the lease, so a dead worker's jobs are back when it is over."""
    return settings.lease_seconds - min(settings.lease_seconds / 10, 1)


class Heartbeat(threading.Thread):
    """Beats on a thread of its own, since Celery's timers stop during a shutdown and a task can block the job loop."""

    def __init__(
        self,
        settings: Settings,
        worker: str,
        report: Callable[[], bytes],
        has_news: threading.Event,
        on_crash: Callable[[BaseException], None],
    ) -> None:
        """Setting `has_news` brings the next beat, and so the next report, forward."""
        super().__init__(name="forebay-heartbeat", daemon=True)
        self._url = settings.shared_redis_url
        self._hold = hold_seconds(settings)
        self._worker = worker
        self._report = report
        self._has_news = has_news
        self._on_crash = on_crash
        self._is_stopping = False
        self._was_away: bool | None = None

    def stop(self) -> None:
        self._is_stopping = True
        self._has_news.set()

    def run(self) -> None:
        try:
            self._keep_beating()
        except Exception as error:
            self._on_crash(error)

    def _keep_beating(self) -> None:
        script_failures = 0
        with connect(self._url) as client:
            while not self._is_stopping:
                self._has_news.clear()
                try:
                    wait, script_failures = self._beat(client), 0
                except ScriptFailed:
                    wait, script_failures = RECONNECT_SECONDS, script_failures + 1
                    if script_failures == MOST_SCRIPT_FAILURES:
                        raise
                except REDIS_ERRORS:
                    # The dispatcher reports the outage.
                    self._was_away, wait = True, RECONNECT_SECONDS
                self._has_news.wait(min(wait, self._hold / RENEWALS_A_LEASE))

    def _beat(self, client: Redis) -> float:
        """Renew the leases, and return the seconds until the next worker would lapse."""
        if self._was_away is None:
            # A worker that starts just after Redis did must not take the others for dead.
            self._was_away = server_info(client, "server").get("uptime_in_seconds", self._hold) < self._hold
        renewal = consumer.renew(self._worker, self._hold, was_away=self._was_away, report=self._report()).run(client)
        self._was_away = False
        if renewal.was_miscounted:
            logger.error("The count of the requests in flight was wrong, and has been made again from their permits")
        for job_id in renewal.killers:
            logger.error("Job %s failed: workers kept dying while they ran it. See `forebay dead`.", job_id)
        return self._hold if renewal.next_lapse_seconds is None else renewal.next_lapse_seconds + _CLOCK_GRAIN_SECONDS


def shared_settings(settings: Settings) -> dict[str, str]:
    """Return by name the settings on which workers should agree, where they are not at their defaults."""
    values = settings.model_dump(mode="json", include=_SHARED, exclude_defaults=True)
    values["servers"] = sorted(server.url for server in settings.servers)
    values["tenants"] = {f"{name}.weight": each.weight for name, each in settings.tenants.items() if each.weight != 1}
    flat: dict[str, str] = {}
    for section, value in values.items():
        if isinstance(value, dict) and len(value) <= _MOST_NAMES:
            flat |= {f"{section}.{name}": _shown(each) for name, each in value.items()}
        else:
            flat[section] = _shown(value)
    return flat


def _shown(value: object) -> str:
    text = json.dumps(value, sort_keys=True)
    return text if len(text) <= _LONGEST_VALUE else f"a long value with the checksum {zlib.crc32(text.encode()):08x}"


def worker_report(
    name: str,
    concurrency: int,
    queues: Collection[str],
    servers: ServerPool,
    rules: Mapping[Need, Rule],
    shared: dict[str, str],
) -> bytes:
    """Return what this process tells `forebay status` about itself, as JSON. Any thread may call this."""
    views = [
        ServerReport(
            url=server.url,
            breaker=cast(BreakerState, server.breaker.state),
            is_ready=server.is_ready and not (servers.problem_of(server) and not server.problem),
            models=list((server.catalog and server.catalog.models) or ()),
            problem=servers.problem_of(server) or server.breaker_reason,
            routes=[route.name for route in (server.catalog and server.catalog.routes) or ()],
            base_model=server.catalog.first_base if server.catalog else "",
            is_stalled=server.progress.is_stalled,
            is_draining=server.is_draining,
        )
        for server in servers.all
    ]
    settings = servers.settings
    said = WorkerReport(
        name=name,
        queues=list(queues),
        concurrency=concurrency,
        max_requests=settings.admission.max_requests,
        admission=settings.admission,
        rules={need.encode(): rule for need, rule in rules.items()},
        model=settings.model and settings.target_of(settings.model),
        servers=views,
        hold_seconds=hold_seconds(settings),
        settings=shared,
    )
    return said.model_dump_json().encode()
