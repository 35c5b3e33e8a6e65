"""The gateway's metrics, and the middleware that gives each request its id, its span and its log line."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

from opentelemetry import propagate
from opentelemetry.trace import SpanKind, StatusCode
from prometheus_client import Counter, Histogram
from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forebay.gateway.files.store import StoreFailed
from forebay.servers.gauges import server_gauges
from forebay.servers.pool import ServerPool
from forebay.telemetry import tracing
from forebay.telemetry.metrics import Metrics

logger = logging.getLogger(__name__)

_SECONDS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600)

HUNG_UP = 499
_ALWAYS = [(b"x-content-type-options", b"nosniff"), (b"cache-control", b"no-store")]
# A server that splits prefill from decoding reads its peer's address from an id that has three underscores.
_REQUEST_ID = re.compile(rb"(?!.*___)[\w.:;=+/@|-]{1,200}")
_METHODS = ("GET", "POST", "DELETE")


class GatewayMetrics(Metrics):
    def __init__(self) -> None:
        super().__init__()
        self._replies = Counter(
            "forebay_gateway_requests", "Requests to the gateway", ["method", "route", "status"], registry=self.registry
        )
        self._durations = Histogram(
            "forebay_gateway_request_duration_seconds",
            "To the end of the reply",
            ["method", "route"],
            buckets=_SECONDS,
            registry=self.registry,
        )

    def count_request(self, *facts: Any, **named: Any) -> None:
        """Count a request once its reply, for which someone waits, has gone out."""
        asyncio.get_running_loop().call_soon(partial(super().count_request, *facts, **named))

    def count_reply(self, method: str, route: str, status: int, seconds: float) -> None:
        self._replies.labels(method, route, status).inc()
        self._durations.labels(method, route).observe(seconds)

    def watch(self, servers: ServerPool, demand: Callable[[], int]) -> None:
        self._servers, self._demand = servers, demand
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("forebay_gateway_demand", "Live requests, open or just turned away", self._demand())
        yield from server_gauges(self._servers.all)


def _callers_id(scope: Scope) -> str | None:
    given = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
    return given.decode() if _REQUEST_ID.fullmatch(given) else None


class ObservingMiddleware:
    def __init__(self, app: ASGIApp, metrics: GatewayMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.monotonic(), HUNG_UP
        scope["request_id"] = _callers_id(scope)
        request_id = scope["request_id"] or f"req_{secrets.token_hex(12)}"

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = scope["status"] = message["status"]
                added = {"x-request-id": request_id} | (scope["principal"].headers if "principal" in scope else {})
                encoded = ((name.encode(), value.encode()) for name, value in added.items())
                message["headers"] = [*message["headers"], *_ALWAYS, *encoded]
            await send(message)

        carrier = {name.decode(): value.decode("latin-1") for name, value in scope["headers"] if name[:5] == b"trace"}
        tracing.pass_through(carrier)
        spanning = tracing.is_on() and tracing.tracer.start_as_current_span(
            "gateway",
            propagate.extract(carrier),
            SpanKind.SERVER,
            record_exception=False,
            set_status_on_exception=False,
        )
        with spanning or nullcontext() as span:
            try:
                await self._app(scope, receive, send_with_headers)
            except Exception as error:
                # Starlette wraps an error that comes once a reply has begun. The connection is closed short of its end.
                if isinstance(error.__cause__, StoreFailed):
                    logger.warning("A download is cut short: %s", error.__cause__)
                elif not isinstance(error.__cause__, ClientDisconnect):
                    status = 500
                    raise
            finally:
                # Anyone can send any method and path.
                method = scope["method"] if scope["method"] in _METHODS else "other"
                route, seconds = getattr(scope.get("route"), "path", "other"), time.monotonic() - started
                tenant = scope["principal"].tenant if "principal" in scope else ""
                self._metrics.count_reply(method, route, status, seconds)
                logger.info("%s %s: %d after %.3f s, %s, tenant %r", method, route, status, seconds, request_id, tenant)
                if span:
                    span.update_name(f"{method} {route}")
                    span.set_attributes(
                        {"http.request.method": method, "http.route": route, "http.response.status_code": status}
                        | {"forebay.tenant": tenant, "forebay.request_id": request_id}
                    )
                    if status >= 500:
                        span.set_status(StatusCode.ERROR)
