"""A span for each request, in the caller's trace. It goes to the provider that vLLM sets up for its own spans."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from opentelemetry import propagate, trace

from inference_server.asgi import Scope

_TRACE_HEADERS = (b"traceparent", b"tracestate")

_tracer = trace.get_tracer("inference_server")


@contextmanager
def server_span(scope: Scope) -> Iterator[Callable[[int | None, str | None], None]]:
    """Yields a function that takes the reply's status and the kind of failure, if any."""
    headers = scope["headers"]
    carrier = {name.decode(): value.decode("latin-1") for name, value in headers if name in _TRACE_HEADERS}
    # An exception's text can quote the prompt.
    with _tracer.start_as_current_span(
        "POST", propagate.extract(carrier), trace.SpanKind.SERVER, record_exception=False, set_status_on_exception=False
    ) as span:
        if span.is_recording():
            # vLLM takes the parent of its `llm_request` span from the headers.
            propagate.inject(carrier)
            others = [header for header in headers if header[0] not in _TRACE_HEADERS]
            scope["headers"] = others + [(name.encode(), value.encode("latin-1")) for name, value in carrier.items()]

        def describe(status: int | None, failure: str | None) -> None:
            span.set_attribute("http.request.method", "POST")
            # The route and not the path, which a caller can make up.
            if route := getattr(scope.get("route"), "path", None):
                span.update_name(f"POST {route}")
                span.set_attribute("http.route", route)
            if status:
                span.set_attribute("http.response.status_code", status)
            if failure and not failure.startswith("4"):
                span.set_attribute("error.type", failure)
                span.set_status(trace.StatusCode.ERROR)

        yield describe
