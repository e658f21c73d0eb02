"""What judges read from a trace or a session, besides the question and the answer."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tracegrade.errors import Skip
from tracegrade.judges.prompts.layout import Block, Step, numbered
from tracegrade.judges.prompts.questions import described_call
from tracegrade.scoring.case import Case
from tracegrade.text import compact
from tracegrade.traces import Message, Span, SpanType, Trace
from tracegrade.traces.messages import parse_messages

WORTH_A_REFERENCE = 80  # characters from which an outline points back to a text, and does not repeat it


class Retrieved(NamedTuple):
    """What one retriever span found."""

    span_id: str
    documents: dict[int, str]  # the text of each that has one, by its place in the span's outputs


def expectations(case: Case) -> dict[str, Any]:
    """Of a session, those of its turns, where a later one wins."""
    if case.expectations is None and case.session:
        return {name: value for trace in case.session for name, value in expectations(Case(trace)).items()}
    return case.expectations or {}


def retrievals(trace: Trace, *, whole: bool) -> list[Retrieved]:
    """With `whole`, documents that were not recorded are a skip, since the response may rest on just those."""
    lost = [found.span for found in trace.retrievals if found.documents is None]
    if len(lost) == len(trace.retrievals) or (whole and not all(span.failed for span in lost)):
        raise trace.why_missing("documents")
    return [
        Retrieved(span.span_id, {n: one.page_content for n, one in enumerate(documents) if one.page_content.strip()})
        for span, documents in trace.retrievals
        if documents is not None
    ]


def documents(trace: Trace) -> list[Block]:
    return numbered("document", all_texts(retrievals(trace, whole=True))) or [Block("documents", "(none were found)")]


def all_texts(found: list[Retrieved]) -> list[str]:
    """Each once: several searches often find the same document."""
    return list(dict.fromkeys(text for retrieval in found for text in retrieval.documents.values()))


def tool_calls(trace: Trace) -> list[Block]:
    """That no tool was called is evidence too, but only in a trace that records the application's steps."""
    if not (trace.tool_calls or trace.available_tools or any(span.is_model_call for span in trace.data.spans)):
        raise Skip("no tool call or model call was recorded", "no_tool_calls")
    return numbered("tool call", map(described_call, trace.tool_calls), Step) or [Block("tool calls", "(none)")]


def grounds(trace: Trace) -> tuple[list[Retrieved], list[Block]]:
    """What was retrieved, and all that a response may rest on: documents, tool results, and what others said before.

    The assistant's own earlier turns are left out, or an invention would pass once it is repeated.
    """
    calls = trace.tool_calls
    # Many agents retrieve through a tool, and have no retriever span.
    found = retrievals(trace, whole=True) if trace.retrievals or not calls else []
    if not found and all(call.result is None and not call.exception for call in calls):
        raise Skip("the trace has no retriever span, and its tools' results were not recorded", "content_not_captured")
    results = [call for call in calls if call.exception or call.result not in (None, "", "[]", [], {})]
    earlier = [message for message in trace.history if message.role in ("user", "tool") and message.content]
    return found, [
        *numbered("document", all_texts(found)),
        *numbered("tool result", map(described_call, results)),
        *(Block(f"earlier {message.role} turn", compact(message.content)) for message in earlier),
    ]


def conversation(session: Sequence[Trace], *, tools: bool = False, timing: bool = False) -> list[Block]:
    """Each turn has fences of its own, so a user cannot put words in the assistant's mouth."""
    if not session:
        raise Skip("the session has no turns")
    for text, what in (("answer", "outputs"), ("question", "inputs")):
        if all(getattr(trace, text) is None for trace in session):
            raise session[-1].why_missing(what)
    blocks = []
    for number, trace in enumerate(session, 1):
        if trace.question is not None:
            blocks.append(Block(f"user turn {number}", trace.question))
        if tools:
            blocks += numbered(f"turn {number}, tool call", map(described_call, trace.tool_calls))
        if trace.answer is not None:
            blocks.append(Block(f"assistant turn {number}", trace.answer))
        else:
            # Without this, a reply that was merely not captured would look like an ask that was ignored.
            failed = trace.info.state == "ERROR"
            note = "The application failed, and gave no reply." if failed else "The reply was not recorded."
            blocks.append(Block(f"note on turn {number}", note))
        if timing:
            blocks.append(Block(f"duration of turn {number}", f"{(trace.info.execution_duration or 0) / 1000:.2f} s"))
    return blocks


def system_messages(session: Sequence[Trace]) -> list[Block]:
    first_seen: dict[str, int] = {}
    for number, trace in enumerate(session, 1):
        for message in trace.history:
            if message.role == "system" and message.content:
                first_seen.setdefault(message.content, number)
    return [Block(f"system message from turn {number}", text) for text, number in first_seen.items()]


def outline(trace: Trace) -> list[Block]:
    """A whole trace as a judge reads it: one block a span, with nothing said twice."""
    spans = trace.data.spans
    if all(span.inputs is None and span.outputs is None and not span.output_messages for span in spans):
        raise trace.why_missing("outputs")
    numbers = {span.span_id: number for number, span in enumerate(spans, 1)}
    # Some frameworks give every tool's span the same name.
    tools = {call.span: call.name for call in trace.tool_calls if call.span}
    start = min(span.start_time_ns for span in spans)
    shown: dict[str, str] = {}
    blocks: list[Block] = []
    for number, span in enumerate(spans, 1):
        inside = f", inside span {numbers[span.parent_id]}" if span.parent_id in numbers else ""
        at, took = (span.start_time_ns - start) / 1e6, (span.end_time_ns - span.start_time_ns) / 1e6
        tool = tools.get(span, "")
        name = span.name if tool in span.name else f"{span.name} {tool}"
        lines = [f"{name} ({span.span_type}{inside}), at {at:.0f} ms for {took:.0f} ms"]
        for part, text in _content(span):
            if text not in shown or len(text) < WORTH_A_REFERENCE:
                lines.append(f"{part}: {text}")
            elif part != "was sent":  # each call of an agent repeats the whole conversation
                lines.append(f"{part}: the same as {shown[text]}")
            shown.setdefault(text, f'"{part}" in span {number}')
        if span.failed:
            lines.append(f"error: {span.exception or 'no details'}")
        blocks.append(Step(f"span {number}", "\n".join(lines)))
    if trace.available_tools:
        blocks.append(Block("available tools", compact(trace.available_tools)))
    return blocks


def _content(span: Span) -> Iterator[tuple[str, str]]:
    is_step = span.span_type not in (SpanType.TOOL, SpanType.RETRIEVER)
    for name, value, verb in (("inputs", span.inputs, "was sent"), ("outputs", span.outputs, "replied")):
        if span.is_model_call:
            messages = span.input_messages if name == "inputs" else span.output_messages
        else:
            only_messages = is_step and isinstance(value, dict) and list(value) == ["messages"]
            messages = parse_messages(value) if only_messages else []
        if any(message.content or message.tool_calls for message in messages):
            yield from ((verb, _spoken(message)) for message in messages)
        elif value is not None:
            # Frameworks pad their state with empty fields. In a tool's result, an empty field says something.
            yield name, compact(_without_empty(value) if is_step and span.parent_id else value)


def _without_empty(value: Any, depth: int = 0) -> Any:
    if isinstance(value, list) and depth < 20:
        return [_without_empty(item, depth + 1) for item in value]
    if isinstance(value, dict) and depth < 20:
        kept = ((key, _without_empty(item, depth + 1)) for key, item in value.items())
        return {key: item for key, item in kept if item is not None and item != {}}
    return value


def _spoken(message: Message) -> str:
    calls = (f"calls {call.name}({compact(call.arguments or '')})" for call in message.tool_calls)
    return " ".join(filter(None, (f"[{message.role}]", message.content, *calls)))
