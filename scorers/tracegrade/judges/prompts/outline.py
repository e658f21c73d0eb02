"""A whole trace as a judge reads it: one block a span, with nothing said twice."""

from collections.abc import Iterator
from typing import Any

from tracegrade.judges.prompts.layout import Block
from tracegrade.text import compact
from tracegrade.traces import Message, Span, SpanType, Trace
from tracegrade.traces.messages import parse_messages

WORTH_A_REFERENCE = 80  # characters


def outline(trace: Trace) -> list[Block]:
    spans = trace.data.spans
    if all(span.inputs is None and span.outputs is None and not span.output_messages for span in spans):
        raise trace.why_missing("outputs")
    numbers = {span.span_id: number for number, span in enumerate(spans, 1)}
    # Some frameworks give every tool's span the same name.
    tools = {call.span: call.name for call in trace.tool_calls if call.span}
    start = min(span.start_time_ns for span in spans)
    shown: dict[str, str] = {}
    blocks = []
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
        blocks.append(Block(f"span {number}", "\n".join(lines)))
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
