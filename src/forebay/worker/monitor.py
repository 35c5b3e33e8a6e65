"""The worker's HTTP port, for Prometheus, Kubernetes's probes and KEDA.

It has threads of its own, so it answers while the worker waits for its first server or a task blocks the loop.
"""

import socket
import socketserver
import threading
from collections.abc import Callable, Collection
from http.server import BaseHTTPRequestHandler
from typing import Any, TypeVar

from prometheus_client import generate_latest

from forebay import strict_json
from forebay.errors import ConfigurationError
from forebay.queue import stock
from forebay.queue.admin.demand import Demand, read_demand
from forebay.queue.batches.reports import count_open
from forebay.queue.connection import REDIS_ERRORS, Redis, connect
from forebay.settings import Settings
from forebay.telemetry.metrics import Metrics
from forebay.worker.engine import Engine
from forebay.worker.gauges import Gauges

PATHS = ("/metrics", "/healthz", "/readyz", "/demand")
_LOOP_PATIENCE_SECONDS = 4
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"

T = TypeVar("T")
Page = tuple[int, str, bytes]


class Monitor(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True

    def __init__(self, settings: Settings, metrics: Metrics, queues: Callable[[], Collection[str]]) -> None:
        assert settings.metrics_port is not None
        self.address_family = socket.AF_INET6 if ":" in settings.metrics_host else socket.AF_INET
        try:
            super().__init__((settings.metrics_host, settings.metrics_port), _Handler)
        except OSError as error:
            where = f"{settings.metrics_host}:{settings.metrics_port}"
            raise ConfigurationError(f"Cannot listen on {where} for metrics_port: {error.strerror}") from None
        self._queues = queues
        self._redis_url = settings.shared_redis_url
        self._registry = metrics.registry
        self.pages = dict(zip(PATHS, (self._metrics, self._health, self._readiness, self._demand), strict=True))
        metrics.registry.register(
            Gauges(
                metrics,
                self._read_demand,
                lambda urls: self._read(stock.read_levels(urls, settings.admission).run),
                lambda: self._read(count_open),
            )
        )
        threading.Thread(target=self.serve_forever, name="forebay-monitor", daemon=True).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Log nothing, since a prober that hangs up early is not worth a traceback."""

    def _read_demand(self) -> Demand | None:
        return self._read(read_demand(list(self._queues())).run)

    def _read(self, read: Callable[[Redis], T]) -> T | None:
        try:
            with connect(self._redis_url) as client:
                return read(client)
        except REDIS_ERRORS:
            return None

    def _metrics(self) -> Page:
        return 200, _METRICS_TYPE, generate_latest(self._registry)

    def _demand(self) -> Page:
        # An error and not 0, which would scale the GPUs away during a blip in Redis.
        demand = self._read_demand()
        if demand is None:
            return _json(503, status="Redis is unreachable")
        return _json(200, demand=demand.total, depth=sum(queue.depth for queue in demand.queues.values()))

    def _health(self) -> Page:
        """Fail only if the job loop is stuck. An outage of Redis or of a server is no reason to restart a worker."""
        engine = Engine.running
        if engine and not engine.is_stopping:
            has_turned = threading.Event()
            engine.jobs.call(has_turned.set)
            if not has_turned.wait(_LOOP_PATIENCE_SECONDS):
                return _json(503, status="the job loop is blocked")
        return _json(200, status="alive")

    def _readiness(self) -> Page:
        engine = Engine.running
        if engine is None:
            return _json(503, status="waiting for Redis and a server")
        return _json(200, status="ready") if engine.dispatcher.queues else _json(503, status="not taking jobs")


class _Handler(BaseHTTPRequestHandler):
    server: Monitor
    timeout = 10

    def do_GET(self) -> None:
        page = self.server.pages.get(self.path.partition("?")[0])
        status, content_type, content = page() if page else _json(404, pages=list(self.server.pages))
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_: Any, **__: Any) -> None:
        """Log nothing, since probes come every few seconds."""


def _json(code: int, **body: Any) -> Page:
    return code, "application/json", strict_json.dumps(body).encode()
