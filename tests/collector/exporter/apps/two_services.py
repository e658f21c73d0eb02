"""A RAG app of two services on the stock SDK, with OpenInference attributes. Prints its trace id."""

import sys

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.propagate import extract, inject
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind

protocol, service, answer = sys.argv[1:]
QUESTION = "How long do returns take?"


def provider_for(name):
    provider = TracerProvider(resource=Resource.create({"service.name": name}))
    provider.add_span_processor(BatchSpanProcessor(GrpcExporter() if protocol == "grpc" else HttpExporter()))
    return provider


def search(headers):
    tracer = backend.get_tracer("search")
    documents = {"openinference.span.kind": "RETRIEVER", "retrieval.documents.0.document.content": "Within 30 days."}
    with tracer.start_as_current_span("POST /search", extract(headers), SpanKind.SERVER):
        tracer.start_span("retrieve", attributes=documents).end()


frontend, backend = provider_for(service), provider_for("search")
tracer = frontend.get_tracer("chat")
content = {"input.value": QUESTION, "output.value": answer}
with tracer.start_as_current_span("chat", attributes={"openinference.span.kind": "CHAIN"} | content) as root:
    with tracer.start_as_current_span("call search", kind=SpanKind.CLIENT):
        inject(carrier := {})
        search(carrier)
    tracer.start_span("generate", attributes={"openinference.span.kind": "LLM"} | content).end()
frontend.shutdown()
backend.shutdown()
print(f"{root.get_span_context().trace_id:032x}")
