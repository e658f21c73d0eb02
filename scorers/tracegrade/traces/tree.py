"""A trace as people read it in a terminal: its span tree, and what scorers see of it."""

import re
from typing import TYPE_CHECKING

from tracegrade.text import as_text
from tracegrade.traces.span import Span
from tracegrade.traces.trace import Trace

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.text import Text

# Escape sequences, control characters other than tab and line feed, text direction overrides, lone surrogates.
_UNSAFE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MAX_INDENT = 24


def plain(text: str) -> str:
    """Text that cannot steer a terminal. Give it to rich as a `Text`, so that brackets are not read as markup."""
    return _UNSAFE.sub("", text)


def render(trace: Trace, *, full: bool = False) -> "RenderableType":
    """The span tree, then the question, answer, documents and tool calls. Long ones are cut unless `full`."""
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    def short(value: object, limit: int = 400) -> "Text":
        text = as_text(value)
        return Text(plain(text if full or len(text) <= limit else f"{text[:limit]}… ({len(text):,} characters)"))

    def missing(what: str) -> "Text":
        return Text(plain(f"none: {trace.why_missing(what).reason}"), "yellow")

    def listed(label: str, items: list["Text"], limit: int = 10) -> None:
        shown = items if full else items[:limit]
        for index, item in enumerate(shown):
            facts.add_row("" if index else label, item)
        if len(shown) < len(items):
            facts.add_row("", Text(f"… and {len(items) - len(shown):,} more", "dim"))

    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="bold", no_wrap=True)
    facts.add_column(overflow="fold")
    if trace.is_genai:
        facts.add_row("question", missing("inputs") if trace.question is None else short(trace.question))
        facts.add_row("answer", missing("outputs") if trace.answer is None else short(trace.answer))
        documents = [Text(f"{n}. ") + short(item.page_content, 160) for n, item in enumerate(trace.documents, 1)]
        listed("documents", documents or ([missing("documents")] if trace.retrievals else []))
        calls = [
            short(f"{call.name}({as_text(call.arguments)}) → {call.exception or as_text(call.result)}", 240)
            for call in trace.tool_calls
        ]
        listed("tool calls", calls)
    else:
        facts.add_row("", Text("No GenAI span, so scorers leave this trace alone.", "dim"))
    if trace.session_id:
        facts.add_row("session", short(trace.session_id))
    if usage := trace.info.token_usage:
        facts.add_row("tokens", f"{usage['input_tokens']:,} in, {usage['output_tokens']:,} out")
    return Group(*_span_lines(trace, None if full else 60), facts)


def _span_lines(trace: Trace, limit: int | None) -> list["Text"]:
    from rich.text import Text

    graph = trace._graph
    lines: list[Text] = []
    # Each entry has the span, what leads up to it on its own line, and what leads up to its children.
    stack = [(span, "", "") for span in reversed(graph.tops)]
    while stack and (limit is None or len(lines) < limit):
        span, lead, indent = stack.pop()
        lines.append(Text(lead, "dim", no_wrap=True, overflow="ellipsis").append(_label(span)))
        indent = indent[-3 * _MAX_INDENT :]
        for position, child in enumerate(reversed(graph.children.get(span, ()))):
            stack.append((child, indent + ("├─ " if position else "└─ "), indent + ("│  " if position else "   ")))
    if stack:
        lines.append(Text(f"… and {len(graph.spans) - len(lines):,} more spans", "dim"))
    return lines


def _label(span: Span) -> "Text":
    from rich.text import Text

    def one_line(text: str) -> str:
        return " ".join(plain(text[:200]).split())

    label = Text(one_line(span.name), "not dim")
    if span.dialect.is_genai:
        label.append(f"  {one_line(span.span_type)}", "cyan").append(f" ({span.dialect.name})", "dim")
    label.append(f"  {max(span.end_time_ns - span.start_time_ns, 0) / 1e6:,.0f} ms", "dim")
    if span.failed:
        label.append(f"  ERROR {one_line(span.exception or '')}", "red")
    return label
