"""AGNTCY's Observe SDK. Its decorators write these spans, and OpenLLMetry's instrumentation those below them."""

from tracegrade.traces import Dialect, Span, SpanType


class Agntcy(Dialect):
    """A decorated workflow, task, agent or tool."""

    name = "AGNTCY Observe"
    markers = ("ioa_observe.span.kind",)
    type_key = "ioa_observe.span.kind"
    types = {"workflow": SpanType.CHAIN, "task": SpanType.CHAIN, "agent": SpanType.AGENT, "tool": SpanType.TOOL}
    input_keys = ("ioa_observe.entity.input",)
    output_keys = ("ioa_observe.entity.output",)
    tool_name_keys = ("ioa_observe.entity.name",)
    namespaces = ("ioa_observe.",)
    harmless_keys = ("ioa_observe.entity.name", "ioa_observe.workflow.name")
    capture_switch = "set OBSERVE_TRACE_CONTENT=true"
    # It writes every object as a dict of its fields, which cannot be told from a structured answer.
    has_app_values = False

    def matches(self, span: Span) -> bool:
        return str(span.get(self.type_key)) != "graph"  # the function that builds the app, and answers nobody
