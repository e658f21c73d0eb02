"""For dialects: a search of the steps below a span."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from tracegrade.traces.span_types import SIDE_STEPS

if TYPE_CHECKING:
    from tracegrade.traces.span import Span


def outermost_below(span: "Span", is_wanted: Callable[["Span"], bool]) -> Iterator["Span"]:
    """The wanted spans with no other above them, in order. Tools, retrievers and guardrails are not searched."""
    pending = span.children[::-1]
    while pending:
        step = pending.pop()
        if step.span_type in SIDE_STEPS:
            continue
        if is_wanted(step):
            yield step
        else:
            pending += step.children[::-1]
