// A RAG app on the OpenTelemetry JavaScript SDK, whose exporter sends OTLP/JSON. Prints its trace id.
const { OTLPTraceExporter } = require("@opentelemetry/exporter-trace-otlp-http");
const { resourceFromAttributes } = require("@opentelemetry/resources");
const { BatchSpanProcessor, NodeTracerProvider } = require("@opentelemetry/sdk-trace-node");

const provider = new NodeTracerProvider({
  resource: resourceFromAttributes({ "service.name": "node-chat" }),
  spanProcessors: [new BatchSpanProcessor(new OTLPTraceExporter())],
});
provider.register();
const tracer = provider.getTracer("chat");
const chat = { "openinference.span.kind": "CHAIN", "input.value": "Returns?", "output.value": "Within 30 days.", tries: 2 };
const found = { "openinference.span.kind": "RETRIEVER", "retrieval.documents.0.document.content": "Within 30 days." };
tracer.startActiveSpan("chat", { attributes: chat }, (root) => {
  tracer.startSpan("retrieve", { attributes: found }).end();
  root.end();
  console.log(root.spanContext().traceId);
});
provider.shutdown();
