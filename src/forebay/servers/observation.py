"""Records the span and the metrics of one request."""

import logging
import re
import time
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.trace import SpanKind, StatusCode

from forebay.protocol.prompts import as_dict
from forebay.servers.call import InferenceCall
from forebay.servers.health.canary import Target
from forebay.telemetry import tracing
from forebay.telemetry.metrics import RequestMetrics

logger = logging.getLogger(__name__)

_SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty")
_SERVER_TIME = re.compile(r"\btotal;dur=(\d{1,12}(?:\.\d+)?)")


class Observation:
    """Records the span, the metrics and the debug line of one request. With all of them off it costs almost nothing."""

    def __init__(
        self,
        url: str,
        target: Target,
        call: InferenceCall,
        metrics: RequestMetrics | None,
        *,
        queued_seconds: float,
        round_trip: float,
    ) -> None:
        self._url = url
        self._target = target
        self._call = call
        self._metrics = metrics
        self._queued_seconds = queued_seconds
        self._round_trip = round_trip
        self._span: trace.Span | None = None
        self.status: int | None = None
        self.chunks = 0
        self.error: Exception | None = None
        self.answer: dict[str, Any] = {}
        self.reply_headers: Mapping[str, str] = {}

    def __enter__(self) -> Self:
        if tracing.is_on():
            name = f"{tracing.service_name()}.inference.{self._target.route.span_name or self._target.route.name}"
            self._span = tracing.tracer.start_span(name, kind=SpanKind.CLIENT)
            with trace.use_span(self._span):
                self.request_headers = tracing.outgoing_headers()
        else:
            self.request_headers = tracing.outgoing_headers()
        if self._call.request_id:
            self.request_headers = {**self.request_headers, "x-request-id": self._call.request_id}
        self._started = time.monotonic()
        return self

    def __exit__(self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None) -> None:
        if not (self._span or self._metrics or logger.isEnabledFor(logging.DEBUG)):
            return
        seconds = time.monotonic() - self._started
        # The type alone, since a server's message can quote the prompt.
        error = type(self.error).__name__ if self.error else "Cancelled" if kind else None
        used = self._target.route.usage(self.answer)
        tokens = used[:2]
        status = str(error if self.status is None or (error and self.status == 200) else self.status)
        route, model = self._target
        logger.debug(
            "%s%s for %r: %s after %.3f s, %d + %d tokens", self._url, route.path, model, status, seconds, *tokens
        )
        if self._metrics:
            inputs, cached = route.count_inputs(self._call.body), used.cached_tokens
            self._metrics.count_request(self._url, model, status, seconds, inputs, tokens, self.chunks, cached)
        if self._span:
            if self._span.is_recording():
                attributes = self._request_attributes() | ({"error.type": error} if error else self._outcome(tokens))
                attributes |= self._times(seconds) if self.status else {}
                self._span.set_attributes({name: value for name, value in attributes.items() if value is not None})
                if error:
                    self._span.set_status(StatusCode.ERROR, error)
            self._span.end()

    def _request_attributes(self) -> dict[str, Any]:
        address = urlsplit(self._url)
        body = self._call.body
        fields = {"max_tokens": body.get("max_completion_tokens") or body.get("max_output_tokens")} | body
        sampling = {name: fields[name] for name in _SAMPLING if isinstance(fields.get(name), int | float)}
        return {
            "server": self._url,
            "model": self._target.model,
            "operation": self._target.route.name,
            "stream": self._call.reader is not None,
            "max_tokens": sampling.get("max_tokens"),
            "gen_ai.operation.name": self._target.route.operation,
            "gen_ai.provider.name": "vllm",
            "gen_ai.request.model": self._target.model,
            **{f"gen_ai.request.{name}": value for name, value in sampling.items()},
            "server.address": address.hostname,
            "server.port": address.port,
            "http.response.status_code": self.status,
            "forebay.queue_seconds": self._queued_seconds,
        }

    def _outcome(self, tokens: tuple[int, int]) -> dict[str, Any]:
        reasons = self._target.route.finish_reasons(self.answer)
        return {
            "prompt_tokens": tokens[0],
            "completion_tokens": tokens[1],
            "gen_ai.usage.input_tokens": tokens[0],
            "gen_ai.usage.output_tokens": tokens[1],
            "gen_ai.response.id": self.answer.get("id"),
            "gen_ai.response.model": self.answer.get("model"),
            "gen_ai.response.finish_reasons": [reason for reason in reasons if isinstance(reason, str)] or None,
        }

    def _times(self, seconds: float) -> dict[str, Any]:
        """Split a request's time into network, queue and inference. Our GPU container reports it; otherwise it is
        estimated."""
        reported = _SERVER_TIME.search(self.reply_headers.get("server-timing", ""))
        in_server = min(max(float(reported[1]) / 1000 if reported else seconds - self._round_trip, 0), seconds)
        in_queue = min(_number(as_dict(self.answer.get("metrics")).get("queue_time_ms")) / 1000, in_server)
        return {
            "forebay.network_seconds": seconds - in_server,
            "forebay.server_queue_seconds": in_queue,
            "forebay.inference_seconds": in_server - in_queue,
            "forebay.times_are_estimated": not reported,
        }


def _number(value: Any) -> float:
    return value if isinstance(value, int | float) and 0 <= value < 2**53 else 0
