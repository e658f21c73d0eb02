"""What a sub-agent's own spans get wrong about it, and only the trace around them can put right.

Agents that work in turn share one list of messages, so the last user message in it may be a colleague's report, and
the last message of all may only pass the turn on.
"""

import re

from tracegrade.traces.graph import SpanGraph
from tracegrade.traces.messages import Message, user_text
from tracegrade.traces.reading.calls import TWIN_WINDOW
from tracegrade.traces.reading.main_path import MainPath
from tracegrade.traces.reading.question import unframed
from tracegrade.traces.span import Span
from tracegrade.traces.span_types import SpanType
from tracegrade.traces.text import is_asking

_HANDOFF = re.compile(r"(?:\b|_)(?:transfer(?:_back)?|hand_?off)_to_", re.IGNORECASE)


def steps_beside(graph: SpanGraph, agent: Span) -> list[Span]:
    """The steps of an agent that a library recorded as its span's siblings.

    Time alone does not show whose they are, since the caller may work while a remote agent runs. So one must also
    have the agent's name, or have put the agent's question to a model.
    """
    if agent.span_type != SpanType.AGENT or agent.parent is None or _first_call(graph, [agent]):
        return []
    others = [span for span in agent.parent.children if span is not agent]
    inside = [span for span in others if span.span_type != SpanType.AGENT and _lies_within(span, agent)]
    if name := agent.get("gen_ai.agent.name"):
        namesakes = [span for span in inside if span.name.endswith(f" {name}") and span.span_type == SpanType.CHAIN]
        if len(namesakes) == 1:
            return namesakes
    rivals = (span.view for span in others if span.span_type == SpanType.AGENT)
    if any(rival.start < agent.view.end and agent.view.start < rival.end for rival in rivals):
        return []
    call, asked = _first_call(graph, inside), agent.dialect.question(agent)
    return inside if call and asked and asked in (user_text(call.input_messages) or "") else []


def may_have_lost_steps(graph: SpanGraph, top: Span) -> bool:
    """Whether a GenAI span whose parent never came ran within this one, and so may belong to it."""
    if top.is_model_call or len(graph.tops) == 1:
        return False
    above = graph.path_to(top)
    orphans = (span for span in graph.tops if span not in above and _lies_within(span, top))
    return any(span.dialect.is_genai for span in graph.walk(orphans))


def shared_question(part: MainPath, whole: MainPath, own: str | None, question: str | None) -> str | None:
    """What a part was asked, given its `own` reading and the whole trace's `question`."""
    if question is None or own == question:
        return own
    if all(message.role != "user" or question != unframed(message.content) for message in _given(part)):
        return own
    return question if own is None or own.startswith("Observation:") or _is_report(own, part, whole) else own


def since_question(part: MainPath, question: str | None) -> list[Message]:
    """What other agents and their tools added to this turn before the part began."""
    messages = part.first_call.prompt if part.first_call else []
    asked = (n for n in reversed(range(len(messages))) if messages[n].role == "user")
    index = next((n for n in asked if question and question in (messages[n].content or "")), len(messages))
    return [item for item in messages[index + 1 :] if item.content and item.role in ("user", "assistant", "tool")]


def reply_before_handing_back(part: MainPath) -> str | None:
    """A framework may follow a worker's reply with a hand-off that no model asked for."""
    span, call = part.output_span, part.last_call
    if span is None or span.failed or call is None:
        return None
    requests = [request for message in span.output_messages[-2:] for request in message.tool_calls]
    return call.text if requests and _HANDOFF.search(requests[-1].name) else None


def handoff(part: MainPath, whole: MainPath) -> str | None:
    """The tool with which a part passed the request on, if that was its last act and another agent went on."""
    call = part.last_call
    if call is None or not any(other.start > call.start for other in whole.calls):
        return None
    names = (request.name for message in call.reply for request in message.tool_calls)
    return next(filter(_HANDOFF.search, names), None)


def _given(part: MainPath) -> list[Message]:
    recorded = part.input_span.input_messages if part.input_span else []
    return [*recorded, *(part.first_call.prompt if part.first_call else ())]


def _is_report(text: str, part: MainPath, whole: MainPath) -> bool:
    """Whether an earlier model call gave this as its reply. One that asks something is a rewritten question."""
    start = min(span.view.start for span in part.graph.tops)
    earlier = [call for call in whole.calls if call.start < start][-TWIN_WINDOW:]
    return not is_asking(text) and any((call.text or "").strip() == text.strip() for call in earlier)


def _first_call(graph: SpanGraph, tops: list[Span]) -> Span | None:
    return next((span for span in graph.walk(tops) if span.is_model_call), None)


def _lies_within(span: Span, outer: Span) -> bool:
    return outer.view.start <= span.view.start and span.view.end <= outer.view.end
