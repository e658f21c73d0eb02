"""What a gate must not take for good news: a row that a scorer could not see, and one that has no answer."""

import re
from typing import Any, Literal

from tracegrade.errors import Skip
from tracegrade.scoring.parts import NO_MATCH
from tracegrade.traces.messages import without_reasoning
from tracegrade.traces.part import HANDED_OFF
from tracegrade.traces.reading.answer import row_answer

# Whether "unlabelled" means that the scorer does not apply depends on the other rows. So it does for "filtered", which
# is a row that has no span for the scorer's `on_spans`.
SkipKind = Literal["inapplicable", "unlabelled", "unseen", "filtered"]

_INAPPLICABLE = ("nothing_to_judge", "no_tool_calls", "no_retriever", "no_documents", HANDED_OFF)
# How release 0.1.0 worded its skips of rows that it could not see. It stored the reason and no kind.
_UNSEEN_REASON = re.compile(
    r"the row has no |content was not captured|incomplete trace|no \w+ to (score|judge):|were not recorded"
    r"|the trace (is incomplete|failed before|ends with a tool|has no GenAI|answers no|has this result)"
    r"|span ['\"].* (has no |cut short|ended with an error|without their text)"
)


def kind_of(skip: Skip) -> SkipKind:
    if skip.is_users_own or skip.code in _INAPPLICABLE:
        return "inapplicable"
    if skip.code == NO_MATCH:
        return "filtered"
    return "unlabelled" if skip.code == "no_expectations" else "unseen"


def kind_of_reason(reason: str) -> SkipKind:
    """For a stored skip that has no kind."""
    if _UNSEEN_REASON.search(reason):
        return "unseen"
    return "unlabelled" if "no expectations" in reason else "inapplicable"


def why_no_answer(outputs: Any, expectations: dict[str, Any]) -> str | None:
    """None if the application answered. 0 and False are answers, and so is an empty value that the row expects."""
    if outputs is None:
        return "it returned None"
    if isinstance(outputs, str):
        is_empty = not (without_reasoning(outputs) or "").strip()
    else:
        is_empty = _holds_nothing(outputs) or _has_blank_text(outputs)
    if not is_empty or any(type(label) is type(outputs) and label == outputs for label in expectations.values()):
        return None
    return "it returned nothing: the answer is empty"


def _holds_nothing(value: Any) -> bool:
    """{"answer": None} holds nothing, whereas {"entities": []} says that there are none."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return all(item is None or (isinstance(item, str | bytes) and not item.strip()) for item in items)


def _has_blank_text(outputs: Any) -> bool:
    """A reply that only calls a tool has no text at all, and is still something to judge."""
    text = row_answer(outputs)
    return text is not None and not text.strip()
