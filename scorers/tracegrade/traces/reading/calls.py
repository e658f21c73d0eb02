"""The model calls of a trace, each once, however many spans recorded it.

One call leaves several spans when a framework and a client are both instrumented. They are nested, or they
are twins in different branches: from different libraries, at the same time, and with nothing that tells them
apart.
"""

from collections import deque
from typing import Any

from tracegrade.traces.graph import SpanGraph, start_order
from tracegrade.traces.lazy import lazy
from tracegrade.traces.messages import Message, ToolCall, final_text, user_text
from tracegrade.traces.span import Span
from tracegrade.traces.span_types import MODEL_CALLS, SpanType

# Twins start within moments of each other. Looking no further back keeps the time linear.
TWIN_WINDOW = 32
# JavaScript's SDK rounds a span's start to the millisecond.
_CLOCK_SLACK_NS = 1_000_000


class ModelCall:
    """One request to a model and its reply, with every span that recorded them."""

    def __init__(self, spans: list[Span]) -> None:
        self.spans = spans  # outermost first

    @property
    def start(self) -> int:
        return self.spans[0].view.start

    @property
    def end(self) -> int:
        return self.spans[0].view.end if len(self.spans) == 1 else max(span.view.end for span in self.spans)

    @lazy
    def asker(self) -> Span:
        """The span that best recorded what the model was sent."""
        if len(self.spans) == 1:
            return self.spans[0]
        return next((span for span in reversed(self.spans) if user_text(span.input_messages)), self.spans[0])

    @lazy
    def replier(self) -> Span:
        """The span that best recorded what the model said."""
        if len(self.spans) == 1:
            return self.spans[0]
        for span in reversed(self.spans):
            if any(message.content is not None or message.tool_calls for message in span.output_messages):
                return span
        return self.spans[0]

    @property
    def prompt(self) -> list[Message]:
        return self.asker.input_messages

    @property
    def reply(self) -> list[Message]:
        return self.replier.output_messages

    @property
    def text(self) -> str | None:
        return final_text(self.reply)

    @lazy
    def requests(self) -> list[ToolCall]:
        return [request for message in self.reply for request in message.tool_calls]

    def first(self, attribute: str) -> Any:
        return next(filter(None, (getattr(span, attribute) for span in reversed(self.spans))), None)

    @lazy
    def _identity(self) -> tuple[Any, ...]:
        response_id = next(filter(None, (span.get("gen_ai.response.id") for span in self.spans)), None)
        return response_id, (self.first("token_usage") or {}).get("output_tokens"), self.first("model_name")

    def is_twin(self, later: "ModelCall") -> bool:
        span = later.spans[0]
        if span.dialect.is_sequel(span):
            own = self.spans[0]
            return own.origin == span.origin and not self.reply and own.input_messages == span.input_messages
        if self.spans[0].view.end < span.view.start or not overlap(self.spans[0], span):
            return False
        if any(own.origin.scope == other.origin.scope for own in self.spans for other in later.spans):
            return False
        (own_id, own_tokens, own_model), (other_id, other_tokens, other_model) = self._identity, later._identity
        if own_id and own_id == other_id:
            return True
        if (own_id and other_id) or (own_tokens and other_tokens and own_tokens != other_tokens):
            return False
        if own_model and other_model and own_model not in other_model and other_model not in own_model:
            return False
        asked, also_asked = user_text(self.prompt), user_text(later.prompt)
        return not asked or not also_asked or asked == also_asked


def overlap(earlier: Span, later: Span) -> bool:
    """Whether `later` ran within `earlier`, or at least for most of the shorter one's time."""
    first, second = earlier.view, later.view
    shared = min(first.end, second.end) - max(first.start, second.start)
    shorter = min(first.end - first.start, second.end - second.start)
    return shared >= 0 and 2 * shared + min(_CLOCK_SLACK_NS, shared) >= shorter


def model_calls(graph: SpanGraph) -> list[ModelCall]:
    """In start order."""
    spans = [span for span in graph.spans if span.span_type in MODEL_CALLS and span.is_model_call]
    if len(spans) < 2:
        return [ModelCall(spans)] if spans else []
    # The model span that each span lies in, with no tool between them.
    around: dict[Span | None, Span | None] = {None: None}
    inner: dict[Span | None, list[Span]] = {}
    parents, models = graph.parents, set(spans)
    for span in graph.walk(graph.tops):
        outer = around[parents[span]]
        if span in models:
            inner.setdefault(outer, []).append(span)
            # A span that stays open while its tools run has the next call inside it, not a copy of itself.
            children = graph.children.get(span)
            runs_tools = children and any(child.span_type == SpanType.TOOL for child in children)
            outer = None if runs_tools and any(message.tool_calls for message in span.output_messages) else span
        around[span] = None if span.span_type == SpanType.TOOL else outer
    nests = []
    pending = inner[None]
    while pending:
        nest = [pending.pop()]
        while len(below := inner.get(nest[-1], [])) == 1:
            nest.append(below[0])
        if below and any(span.recorded_inputs is not None or span.recorded_outputs is not None for span in below):
            pending += below  # a step that made several calls, and is not one itself
        else:
            nests.append(nest + below)
    calls: list[ModelCall] = []
    recent: deque[ModelCall] = deque(maxlen=TWIN_WINDOW)
    for call in map(ModelCall, sorted(nests, key=lambda nest: start_order(nest[0]))):
        twin = next((other for other in recent if len(other.spans) < TWIN_WINDOW and other.is_twin(call)), None)
        if twin is None:
            calls.append(call)
            recent.append(call)
        else:
            spans = twin.spans + call.spans
            vars(twin).clear()  # its lazy attributes were worked out without the new spans
            twin.spans = spans
    return calls


def total(graph: SpanGraph, calls: list[ModelCall], attribute: str) -> dict[str, Any] | None:
    """The sum of `token_usage` or `llm_cost`. Parents repeat their children's figures, so they count only alone."""
    amounts = [amount for call in calls if (amount := call.first(attribute))]
    if not amounts:
        outermost = graph.walk(graph.tops, lambda span: not getattr(span, attribute))
        amounts = [amount for span in outermost if (amount := getattr(span, attribute))]
    totals: dict[str, Any] = {}
    for amount in amounts:
        for key, number in amount.items():
            totals[key] = totals.get(key, 0) + number
    return totals or None
