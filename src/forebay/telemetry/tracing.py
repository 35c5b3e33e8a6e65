"""OpenTelemetry: setting it up, and carrying a trace's context."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import context, propagate, trace

from forebay.errors import ConfigurationError

DEFAULT_SERVICE = "forebay"

tracer = trace.get_tracer("forebay")


def is_on() -> bool:
    """Return whether anyone has set a provider that records spans."""
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)


def service_name() -> str:
    resource = getattr(trace.get_tracer_provider(), "resource", None)
    name = str(resource.attributes.get("service.name", "")) if resource else ""
    return DEFAULT_SERVICE if not name or name.startswith("unknown_service") else name


@contextmanager
def span(name: str, **attributes: Any) -> Iterator[dict[str, Any]]:
    """Open a span and yield its attributes. Of an error it keeps only the type, as a message can quote the prompt."""
    if not is_on():
        yield attributes
        return
    with tracer.start_as_current_span(name, record_exception=False, set_status_on_exception=False) as current:
        try:
            yield attributes
        except Exception as error:
            attributes["error.type"] = type(error).__name__
            current.set_status(trace.StatusCode.ERROR, type(error).__name__)
            raise
        finally:
            current.set_attributes(attributes)


def outgoing_headers() -> dict[str, str]:
    """Return `traceparent` and `tracestate`, or nothing outside a trace."""
    headers: dict[str, str] = {}
    if trace.get_current_span().get_span_context().is_valid:
        propagate.inject(headers)
    return headers


def pass_through(headers: Mapping[str, Any]) -> None:
    """Enter a caller's trace for the rest of this context, so that it reaches the server though no span is made."""
    carrier = {name: value for name in ("traceparent", "tracestate") if isinstance(value := headers.get(name), str)}
    if carrier and not is_on():
        context.attach(propagate.extract(carrier))


def exporter_names() -> list[str]:
    """Return the exporters that the `OTEL_*` variables ask for. Unlike the standard, there is none by default."""
    variable = os.environ.get
    if variable("OTEL_SDK_DISABLED", "").lower() == "true":
        return []
    has_endpoint = variable("OTEL_EXPORTER_OTLP_ENDPOINT") or variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    names = [name.strip() for name in (variable("OTEL_TRACES_EXPORTER") or ("otlp" if has_endpoint else "")).split(",")]
    protocol = variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or variable("OTEL_EXPORTER_OTLP_PROTOCOL")
    otlp = "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
    return [otlp if name == "otlp" else name for name in names if name not in ("", "none")]


def set_up_from_environment() -> None:
    """Set up tracing in one of Forebay's own processes, unless the user's code has set a provider."""
    names = exporter_names()
    if not names or is_on():
        return
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create()
    if str(resource.attributes.get("service.name")).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": DEFAULT_SERVICE}))
    provider = TracerProvider(resource=resource)
    for name in names:
        found = next(iter(entry_points(group="opentelemetry_traces_exporter", name=name)), None)
        if found is None:
            package = f"opentelemetry-exporter-{name.replace('_', '-')}"
            raise ConfigurationError(f"The OTEL_* variables ask for the exporter {name!r}. Is {package} installed?")
        try:
            provider.add_span_processor(BatchSpanProcessor(found.load()()))
        except ValueError as error:
            raise ConfigurationError(f"Bad OTEL_* variable: {error}") from None
    trace.set_tracer_provider(provider)
