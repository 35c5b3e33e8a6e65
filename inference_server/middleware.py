"""Plain ASGI middleware for `vllm serve --middleware`. It passes each message on as it comes, and buffers none."""

import time
from contextlib import suppress

from prometheus_client import Counter, Gauge

from inference_server.asgi import App, Message, Receive, Scope, Send
from inference_server.gpu_memory import GpuLost, Gpus
from inference_server.health import answer_health, model_name
from inference_server.tracing import server_span

_STREAM_ERROR = b'data: {"error"'


class Middleware:
    def __init__(self, app: App) -> None:
        self._app = app
        self._gpus = Gpus()
        # Made here and not at import, because vLLM drops all "vllm:" series as its engine starts.
        self._failures = Counter(
            "vllm:request_failure_total", "Requests that were refused or failed", ["model_name", "status"]
        )
        self._memory = Gauge(
            "vllm:gpu_memory_usage_bytes", "GPU memory in use", ["model_name", "gpu"], multiprocess_mode="mostrecent"
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif scope["method"] == "POST":
            await self._serve(scope, receive, send)
        elif scope["path"] == "/health":
            await answer_health(self._app, self._gpus, scope, send)
        else:
            if scope["path"].rstrip("/") == "/metrics":
                await self._update_metrics(model_name(scope))
            await self._app(scope, receive, send)

    async def _update_metrics(self, model: str) -> None:
        # A series has to start at 0 for `rate` to see its first event.
        self._failures.labels(model, "500")
        self._memory.clear()
        with suppress(GpuLost):
            for index, memory in enumerate(await self._gpus.memory()):
                self._memory.labels(model, str(index)).set(memory.used)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.monotonic()
        status: int | None = None
        failure: str | None = None

        async def watch(message: Message) -> None:
            nonlocal status, failure
            if message["type"] == "http.response.start":
                status = message["status"]
                failure = str(status) if message["status"] >= 400 else None
                # From this the caller tells the time on the network from the time in here.
                timing = b"total;dur=%.3f" % (1000 * (time.monotonic() - started))
                message = {**message, "headers": [*message.get("headers", ()), (b"server-timing", timing)]}
            elif status == 200 and message.get("body", b"").startswith(_STREAM_ERROR):
                # A stream has already said 200 by the time that it fails.
                failure = "stream"
            await send(message)

        with server_span(scope) as describe:
            try:
                await self._app(scope, receive, watch)
            except Exception:
                failure = failure or "500"
                raise
            finally:
                describe(status, failure)
                if failure:
                    self._failures.labels(model_name(scope), failure).inc()
