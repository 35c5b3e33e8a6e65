"""The receiving ends of traces and metrics."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import httpx
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families


class Span(NamedTuple):
    service: str
    name: str
    trace_id: str
    id: str
    parent: str
    state: str
    attributes: dict
    is_error: bool


def _values(attributes):
    return {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in attributes}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        assert self.path == "/v1/traces"
        self.server.take(content)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *args):
        pass


class OtlpReceiver(ThreadingHTTPServer):
    """OTLP over HTTP, in protobuf."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.spans = []
        self.raw = b""
        self._news = threading.Condition()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()

    def variables(self, service=None):
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "OTEL_BSP_SCHEDULE_DELAY": "100",
        }
        return variables | {"OTEL_BSP_MAX_QUEUE_SIZE": "10000"} | ({"OTEL_SERVICE_NAME": service} if service else {})

    def take(self, content):
        with self._news:
            self.raw += content
            for batch in ExportTraceServiceRequest.FromString(content).resource_spans:
                service = _values(batch.resource.attributes)["service.name"]
                for span in (span for scope in batch.scope_spans for span in scope.spans):
                    ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
                    facts = span.trace_state, _values(span.attributes), span.status.code == 2
                    self.spans.append(Span(service, span.name, *ids, *facts))
            self._news.notify_all()

    def wait_for(self, name, count=1, timeout=30, trace_id=None):
        def found():
            return [span for span in self.spans if span.name == name and trace_id in (None, span.trace_id)]

        with self._news:
            assert self._news.wait_for(lambda: len(found()) >= count, timeout), {span.name for span in self.spans}
            return found()

    def ancestry(self, span):
        """From the root of its trace down to the span."""
        with self._news:
            assert not span.parent or self._news.wait_for(lambda: any(s.id == span.parent for s in self.spans), 30)
        parent = next((other for other in self.spans if other.id == span.parent), None)
        return [*(self.ancestry(parent) if parent else ()), span]


def get(url, timeout=10):
    return httpx.get(url, trust_env=False, timeout=timeout)


def status_of(url):
    try:
        return get(url).status_code
    except httpx.TransportError:
        return None


class Scrape:
    def __init__(self, url):
        self.text = get(f"{url}/metrics").text
        self.samples = [sample for family in text_string_to_metric_families(self.text) for sample in family.samples]
        self.names = {sample.name for sample in self.samples}

    def __call__(self, name, **labels):
        """The sum of the series that have these labels, or None if there is none."""
        values = [s.value for s in self.samples if s.name == name and labels.items() <= s.labels.items()]
        return sum(values) if values else None


CALLER = """
import sys
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from forebay.tasks import chat

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)
tracer = trace.get_tracer("web")
"""
"""The start of a producer that sets a provider and makes no call to Forebay about it."""
