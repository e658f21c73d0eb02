"""The trace model: one surface for the spans of every instrumentation library."""

from tracegrade.traces.dialects import Dialect, register_dialect
from tracegrade.traces.documents import Document
from tracegrade.traces.files import parse_traces, read_traces
from tracegrade.traces.info import TraceData, TraceInfo, TraceState
from tracegrade.traces.logs import is_genai_log as is_genai_log
from tracegrade.traces.messages import Message, ToolCall
from tracegrade.traces.retrievals import Retrieval
from tracegrade.traces.span import Span, SpanEvent, SpanStatus, SpanStatusCode
from tracegrade.traces.span_types import SpanType
from tracegrade.traces.text import request_text, response_text
from tracegrade.traces.trace import Trace
from tracegrade.traces.trace import traces_from_groups as traces_from_groups

__all__ = [
    "Dialect",
    "Document",
    "Message",
    "Retrieval",
    "Span",
    "SpanEvent",
    "SpanStatus",
    "SpanStatusCode",
    "SpanType",
    "ToolCall",
    "Trace",
    "TraceData",
    "TraceInfo",
    "TraceState",
    "parse_traces",
    "read_traces",
    "register_dialect",
    "request_text",
    "response_text",
]
