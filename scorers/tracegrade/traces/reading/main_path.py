"""Which spans speak for the whole trace, written once for every dialect.

The outermost span with content above the first model call holds the inputs, and the one above the last holds the
outputs. Tools, retrievers, guardrails and all below them are side steps, which never answer. Nor does work
that follows the reply. Where a span failed or lost its content, nothing earlier takes its place.
"""

import re
from bisect import bisect
from itertools import pairwise

from tracegrade.traces.graph import SpanGraph, start_order
from tracegrade.traces.lazy import lazy
from tracegrade.traces.messages import user_text
from tracegrade.traces.reading.afterwards import gives_title, late_work, may_have_late_work
from tracegrade.traces.reading.calls import TWIN_WINDOW, ModelCall, model_calls
from tracegrade.traces.retrievals import Retrieval, retrievals
from tracegrade.traces.span import Span
from tracegrade.traces.span_types import SIDE_STEPS, SpanType
from tracegrade.traces.text import is_asking
from tracegrade.traces.values import as_dict, maybe_json

_VERDICT = re.compile(
    r"\W*(yes|no|true|false|ok|(un)?safe|pass(ed)?|fail(ed)?|allow(ed)?|block(ed)?|approved?|reject(ed)?|flagged"
    r"|(in)?valid|(un)?grounded|clean|[\d.]+(/\d+)?)\W*(\n.*|(?<=[:-] ).*)?",
    re.IGNORECASE | re.DOTALL,
)
# What a supervisor says when it has no more work for its workers
_ENDS_RUN = re.compile(r"\W*(next\W+)?(FINISH|__end__)\W*")
_VERDICT_FIELD = re.compile("safe|verdict|flag|score|pass|allow|block|valid|violat|grade|approv|^is_|^ok$")


class MainPath:
    """The model calls and the spans through which a trace's request became its answer."""

    def __init__(self, graph: SpanGraph) -> None:
        self.graph = graph
        # An evaluator's own run holds other requests and its verdicts on them, and answers none.
        self.is_evaluation = graph.root is not None and graph.root.span_type == SpanType.EVALUATOR

    @lazy
    def calls(self) -> list[ModelCall]:
        return model_calls(self.graph)

    @lazy
    def retrievals(self) -> list[Retrieval]:
        found = retrievals(self.graph)
        return [one for one in found if one.span not in self.outside] if found and self.outside else found

    @lazy
    def outside(self) -> set[Span]:
        """The spans that are no part of this turn: earlier turns, and work that followed the reply."""
        if len(self.graph.by_id) < 3:
            return set()
        earlier = _earlier_turns(self.graph) or self._earlier_exchanges()
        if not may_have_late_work(self.graph):
            return earlier
        aside = self._helpers | earlier
        return earlier | late_work(self.graph, [call for call in self.calls if aside.isdisjoint(call.spans)])

    def _earlier_exchanges(self) -> set[Span]:
        """Where the app has put one span without inputs around several questions, the spans before the last one."""
        graph = self.graph
        if graph.root is None or graph.root.recorded_inputs is not None or len(self.calls) < 2:
            return set()
        calls = [call for call in self.calls[-TWIN_WINDOW:] if self._helpers.isdisjoint(call.spans)]
        # A call that a tool followed gave no answer, which is quicker to see than to read from its reply.
        tools = [span.view.start for span in graph.spans if span.span_type == SpanType.TOOL]
        ended = [one for one, then in pairwise(calls) if bisect(tools, one.start) == bisect(tools, then.start)]
        if not ended:
            return set()
        around = set(graph.path_to(ended[-1].spans[0])).intersection(graph.path_to(calls[-1].spans[0]))
        if any(span.recorded_inputs is not None for span in around):
            return set()
        answered = next((call for call in reversed(ended) if call.text), None)
        if answered is None or not _asks_anew(calls[-1], answered, calls[: calls.index(answered) + 1]):
            return set()
        return {span for span in graph.spans if span.view.start < answered.end} - around

    @lazy
    def _side_steps(self) -> set[Span]:
        return self._helpers | self.outside if self.outside else self._helpers

    def is_side_step(self, span: Span) -> bool:
        return span in self._side_steps

    @lazy
    def _helpers(self) -> set[Span]:
        """Tools, retrievers and guardrails, and all below them."""
        graph = self.graph
        steps = [span for span in graph.spans if span is not graph.root and _is_side_step(span)]
        aside = set(steps)
        if steps:
            below = (child for span in steps for child in graph.children.get(span, ()) if child not in aside)
            tops = frozenset(steps)
            aside.update(graph.walk(list(below), lambda span: span not in tops))
        return aside

    @lazy
    def _main_calls(self) -> list[ModelCall]:
        if len(self.graph.by_id) == 1 or not (aside := self._side_steps):
            return self.calls
        return [call for call in self.calls if aside.isdisjoint(call.spans)]

    @lazy
    def first_call(self) -> ModelCall | None:
        """The first call with any content, even content that cannot be read."""
        calls = self._main_calls
        if len(calls) < 2:
            return calls[0] if calls else None
        return next((call for call in calls if call.asker.recorded_inputs is not None or call.reply), calls[0])

    @lazy
    def last_call(self) -> ModelCall | None:
        """The call that gave the answer: the last, unless that only judges another, names the chat or ends the run."""
        calls = self._main_calls
        if len(calls) < 2:
            return self.first_call
        calls = sorted(calls, key=lambda call: call.end)[-TWIN_WINDOW:]
        # The span of a call that asked for tools may stay open while they and the next call run.
        while len(calls) > 1 and calls[-1].start < calls[-2].start and calls[-1].requests:
            calls.pop()
        if len(calls) > 1 and (gives_title(calls[-1], calls[-2]) or _ENDS_RUN.fullmatch(calls[-1].text or "")):
            calls.pop()
        while len(calls) > 1 and _is_verdict(calls[-1].text):
            # A call that ended before the last search wrote a query, so it cannot be the answer under review.
            searched = max((found.span.view.end for found in self.retrievals), default=0)
            if not any(call.end >= searched and _judges(calls[-1], call) for call in calls[:-1]):
                break
            calls.pop()
        return calls[-1]

    @lazy
    def input_span(self) -> Span | None:
        """The span whose inputs are the trace's."""
        root = self.graph.root
        if root is not None and root.recorded_inputs is not None and not self._is_stale(root, "first_call"):
            return root
        call = self.first_call
        if call is None:
            candidates = [span for span in self.graph.walk(self.graph.tops) if span not in self._side_steps]
            candidates += [retrieval.span for retrieval in self.retrievals]
        else:
            candidates = self.graph.path_to(call.spans[0]) + call.spans
        for span in candidates:
            if span.recorded_inputs is not None and not self._is_stale(span, "first_call"):
                return span
        return None

    @lazy
    def output_span(self) -> Span | None:
        """The span whose outputs are the trace's, or the one that failed to give or to keep them."""
        root = self.graph.root
        if root is None or (root.recorded_outputs is not None and not self._is_stale(root, "last_call")):
            return root
        if (call := self.last_call) is not None:
            above = [span for span in self.graph.path_to(call.spans[0])[:-1] if not self._is_stale(span, "last_call")]
            holder = next(filter(_ends_search, above), None)
            # Of the spans of one call, any that has the output will do.
            holder = holder or next((span for span in call.spans if span.recorded_outputs is not None), None)
            return holder or next(filter(_ends_search, call.spans), None)
        if _ends_search(root):
            return root
        # With no model call to go by, the step that ended last gave the result.
        outermost = list(self.graph.walk(self.graph.tops, lambda span: not _ends_search(span)))
        ends = [span for span in outermost if span not in self._side_steps and span.dialect.is_genai]
        last = max(filter(_ends_search, ends), key=lambda span: (span.view.end, start_order(span)), default=None)
        # A flow that goes on to another step and returns nothing, as one that fills an index does, has no answer.
        steps = ends + [span for span in outermost if span.span_type == SpanType.MEMORY]
        if last is not None and root.dialect.is_genai and any(_is_sink(span, last) for span in steps):
            return None
        return last

    def _is_stale(self, span: Span, end: str) -> bool:
        if not span.dialect.may_be_stale or len(self.graph.children.get(span, ())) < 2:
            return False
        call: ModelCall | None = getattr(self, end)
        return call is not None and span not in call.spans

    @property
    def failed(self) -> bool:
        """A failed child does not fail the trace, unless the root is of a kind that never reports an error."""
        root = self.graph.root
        if root is None:
            return any(span.failed for span in self.graph.tops)
        if root.failed or not root.dialect.hides_errors(root):
            return root.failed
        return self.output_span is not None and self.output_span.failed


def _earlier_turns(graph: SpanGraph) -> set[Span]:
    """Of a trace that holds a whole conversation, the spans before its last turn."""
    turns = [span for span in graph.spans if span.dialect.opens_turn(span)]
    if len(turns) < 2:
        return set()
    last = max(turns, key=start_order)
    own = {*graph.path_to(last), *graph.walk([last])}
    earlier = {span for span in graph.spans if span.view.start < last.view.start}
    return earlier.union(graph.walk(span for span in turns if span not in own)) - own


def _asks_anew(call: ModelCall, answered: ModelCall, earlier: list[ModelCall]) -> bool:
    """Whether a call was asked a question of its own, as opposed to being the next step towards one answer."""
    asked, reply = (user_text(call.prompt) or "").strip(), (answered.text or "").strip()
    if not is_asking(asked) or call.start < answered.end or reply in asked:
        return False
    texts = [text.strip() for other in earlier for text in (user_text(other.prompt), other.text) if text]
    if any(asked in text or text in asked for text in texts):
        return False
    has_history = any(message.role == "assistant" and message.content == answered.text for message in call.prompt)
    return has_history or ("\n" not in asked and is_asking(user_text(answered.prompt) or ""))


def _is_side_step(span: Span) -> bool:
    if span.span_type in SIDE_STEPS:
        return not span.dialect.also_answers(span)
    if span.dialect.is_aside(span):
        return True
    # Few libraries have a type for these. A name such as answer_with_guardrails is the app itself.
    name = span.view.name.lower()
    return (b"guardrail" in name or b"moderation" in name) and b"with" not in name


def _ends_search(span: Span) -> bool:
    if span.recorded_outputs is not None or span.failed:
        return True
    return span.view.dropped_attributes_count > 0 and span.dialect.is_genai


def _is_sink(span: Span, earlier: Span) -> bool:
    return span.view.start >= earlier.view.end and span.recorded_inputs is not None and span.recorded_outputs is None


def _is_verdict(text: str | None) -> bool:
    if text is None:
        return False
    fields = as_dict(maybe_json(text.strip()))
    return any(map(_VERDICT_FIELD.search, fields)) or _VERDICT.fullmatch(text[:200]) is not None


def _judges(judge: ModelCall, other: ModelCall) -> bool:
    """Whether a call was shown another's answer in order to rule on it, or ran beside it."""
    answer = other.text
    # A reply that ends in a question mark is a rewritten question, and "Yes." is then an answer, not a verdict.
    if not answer or _is_verdict(answer) or is_asking(answer):
        return False
    if judge.start < other.end:
        return True
    # An answer that is only an earlier turn of the conversation is not under review.
    shown = [message for message in judge.prompt if answer.strip() in (message.content or "")]
    return any(message.role != "assistant" or message is judge.prompt[-1] for message in shown)
