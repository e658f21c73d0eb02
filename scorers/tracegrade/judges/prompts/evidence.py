"""What judges read from a trace or a session, besides the question and the answer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tracegrade.errors import Skip
from tracegrade.judges.prompts.layout import Block, numbered
from tracegrade.judges.prompts.questions import described_call
from tracegrade.scoring.case import Case
from tracegrade.text import compact
from tracegrade.traces import Trace
from tracegrade.traces.state import this_turn
from tracegrade.traces.text import row_question
from tracegrade.traces.values import maybe_structure


class Found(NamedTuple):
    """What one retriever span found."""

    span_id: str
    documents: dict[int, str]  # the text of each that has one, by its place in the span's outputs


def expectations(case: Case) -> dict[str, Any]:
    """Of a session, those of its turns, where a later one wins."""
    if case.expectations is None and case.session:
        return {name: value for trace in case.session for name, value in expectations(Case(trace)).items()}
    return case.expectations or {}


def retrievals(trace: Trace, *, whole: bool) -> list[Found]:
    """With `whole`, documents that were not recorded are a skip, since the response may rest on just those."""
    lost = [found.span for found in trace.retrievals if found.documents is None]
    if len(lost) == len(trace.retrievals) or (whole and not all(span.failed for span in lost)):
        raise trace.why_missing("documents")
    return [
        Found(span.span_id, {n: one.page_content for n, one in enumerate(documents) if one.page_content.strip()})
        for span, documents in trace.retrievals
        if documents is not None
    ]


def documents(trace: Trace) -> list[Block]:
    return numbered("document", all_texts(retrievals(trace, whole=True))) or [Block("documents", "(none were found)")]


def all_texts(found: list[Found]) -> list[str]:
    """Each once: several searches often find the same document."""
    return list(dict.fromkeys(text for retrieval in found for text in retrieval.documents.values()))


def tool_calls(trace: Trace) -> list[Block]:
    """That no tool was called is evidence too, but only in a trace that records the application's steps."""
    if not (trace.tool_calls or trace.available_tools or any(span.is_model_call for span in trace.data.spans)):
        raise Skip("no tool call or model call was recorded", "no_tool_calls")
    return numbered("tool call", map(described_call, trace.tool_calls)) or [Block("tool calls", "(none)")]


def latest_request(question: str) -> str:
    """A row's question can be a whole conversation, with the assistant's earlier turns in it."""
    whole = maybe_structure(question)
    latest = this_turn(whole)
    return question if latest == whole else row_question(latest) or question


def grounds(trace: Trace) -> tuple[list[Found], list[Block]]:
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
