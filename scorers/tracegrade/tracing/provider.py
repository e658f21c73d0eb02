"""Spans go to the app's global tracer provider. An app that has set none gets a private one, which exports to
`OTEL_EXPORTER_OTLP_ENDPOINT` if that is set. The global slot is never taken, since the app may fill it later.
"""

import functools
import os
import threading
from importlib import import_module
from typing import TYPE_CHECKING, cast
from urllib.parse import urlsplit

from opentelemetry import trace as otel

from tracegrade.remote import otlp_protocol, otlp_variable

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

_lock = threading.Lock()
_private: "TracerProvider | None" = None


def tracer_provider() -> "TracerProvider":
    """The SDK provider that `@trace` uses from now on, for `evaluate()` to add its span processor to."""
    global _private
    provider = otel.get_tracer_provider()
    if hasattr(provider, "add_span_processor"):
        return cast("TracerProvider", provider)
    with _lock:
        if _private is None:
            from opentelemetry.sdk.trace import TracerProvider

            private = TracerProvider()  # it flushes at exit
            if has_endpoint():
                private.add_span_processor(_exporting_processor())
            _private = private
    return _private


def tracer() -> otel.Tracer:
    return _tracer(_provider())


def _provider() -> otel.TracerProvider:
    provider = otel.get_tracer_provider()
    if not isinstance(provider, otel.ProxyTracerProvider | otel.NoOpTracerProvider):
        return provider
    if _private is None and isinstance(provider, otel.ProxyTracerProvider) and has_endpoint():
        return tracer_provider()
    return _private or provider


@functools.lru_cache(maxsize=4)
def _tracer(provider: otel.TracerProvider) -> otel.Tracer:
    return provider.get_tracer("tracegrade")


def has_endpoint() -> bool:
    return bool(otlp_variable("traces", "ENDPOINT")[1]) and os.environ.get("OTEL_TRACES_EXPORTER") != "none"


def may_export() -> bool:
    """Whether spans go anywhere. An app that sets up a provider may name its endpoint in code."""
    return has_endpoint() or hasattr(otel.get_tracer_provider(), "add_span_processor")


def _exporting_processor() -> "SpanProcessor":
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    (_, endpoint), (_, named) = otlp_variable("traces", "ENDPOINT"), otlp_variable("traces", "PROTOCOL")
    address = urlsplit(endpoint if "//" in endpoint else f"//{endpoint}").netloc
    transport = "grpc" if otlp_protocol(named, address) == "grpc" else "http"
    module = import_module(f"opentelemetry.exporter.otlp.proto.{transport}.trace_exporter")
    return BatchSpanProcessor(module.OTLPSpanExporter())
