"""MLflow Tracing, and our own `@trace`. Every attribute that they set is JSON text."""

from functools import lru_cache
from typing import Any

from tracegrade.text import to_json
from tracegrade.traces.dialects.base import Dialect, costs, token_usage
from tracegrade.traces.dialects.genai import GenAi
from tracegrade.traces.messages import ToolCall
from tracegrade.traces.span import Span
from tracegrade.traces.span_types import SpanType
from tracegrade.traces.values import Cut, as_str, decode, from_json, whole

TYPE = "mlflow.spanType"
INPUTS = "mlflow.spanInputs"
OUTPUTS = "mlflow.spanOutputs"
TAG_PREFIX = "mlflow.traceTag."
# MLflow's OTLP export has no place for these.
METADATA_PREFIX = "tracegrade.trace_metadata."
EXPECTATION_PREFIX = "tracegrade.expectation."

_LONGEST_TYPE = 1000  # bounds what the cache of types can hold
_NOT_JSON = (TAG_PREFIX, "tracegrade.", "eval.")


class MLflow(Dialect):
    """A span whose type, inputs or outputs MLflow has set."""

    name = "MLflow"
    precedence = 100
    markers: tuple[str, ...] = (TYPE, INPUTS, OUTPUTS)
    model_keys = ("mlflow.llm.model", "model", *Dialect.model_keys)
    tools_keys = ("mlflow.chat.tools", *Dialect.tools_keys)
    session_keys = ("mlflow.trace.session", TAG_PREFIX + "mlflow.trace.session")
    user_keys = ("mlflow.trace.user", TAG_PREFIX + "mlflow.trace.user")
    metadata_keys = ("metadata",)
    namespaces = ("mlflow.chat", "mlflow.chunk", INPUTS, OUTPUTS)
    content_keys = (INPUTS, OUTPUTS, EXPECTATION_PREFIX + "*")
    harmless_keys = (
        *(TYPE, TAG_PREFIX + "*", "mlflow.traceRequestId", "mlflow.spanFunctionName", "mlflow.spanLogLevel"),
        *("mlflow.message.format", "mlflow.chat.tokenUsage", "mlflow.llm.cost"),
    )
    capture_switch = "call span.set_inputs() and span.set_outputs(), or use the @trace decorator"

    def matches(self, span: Span) -> bool:
        # On a shared provider, MLflow stamps a null type on every other library's spans.
        attributes = span.view.attributes
        return INPUTS in attributes or OUTPUTS in attributes or span.get(TYPE) != "null"

    def span_type(self, span: Span) -> str:
        return _span_type(span.view.attributes.get(TYPE, b"")[:_LONGEST_TYPE])

    def attribute(self, key: str, value: Any) -> Any:
        if not isinstance(value, str) or key.startswith(_NOT_JSON):
            return value
        decoded = from_json(value)
        return value if isinstance(decoded, Cut) else decoded

    def inputs(self, span: Span) -> Any:
        return from_json(span.get(INPUTS))

    def outputs(self, span: Span) -> Any:
        return from_json(span.get(OUTPUTS))

    def retriever_outputs(self, span: Span) -> Any:
        return whole(span.recorded_outputs)

    def correct_call(self, call: ToolCall, span: Span) -> None:
        if call.name.endswith(("Tool.call", "Tool.acall", "Tool.__call__")):  # LlamaIndex
            call.name = as_str(span.get_attribute("name")) or call.name

    def usage(self, span: Span) -> dict[str, int] | None:
        return token_usage(from_json(span.get("mlflow.chat.tokenUsage"))) or super().usage(span)

    def cost(self, span: Span) -> dict[str, float] | None:
        return costs(from_json(span.get("mlflow.llm.cost")))


@lru_cache(maxsize=256)
def _span_type(encoded: bytes) -> str:
    return as_str(from_json(decode(encoded))) or SpanType.UNKNOWN


class MLflowConventions(GenAi):
    """MLflow's own translation of its spans to the GenAI conventions."""

    name = "MLflow in the GenAI conventions"
    scopes = ("mlflow",)
    capture_switch = "unset MLFLOW_ENABLE_OTEL_GENAI_SEMCONV, which drops the content of all but model and tool spans"


def encode_attribute(key: str, value: Any) -> Any:
    """What `MLflow.attribute` reads back as `value`. Plain values stay plain where they can, for backends to search."""
    if not key.startswith("mlflow."):
        if type(value) in (bool, float) or (type(value) is int and abs(value) < 2**63):
            return value
        if type(value) is str and value.isprintable() and (key.startswith(_NOT_JSON) or from_json(value) is value):
            return value
    return to_json(value)
