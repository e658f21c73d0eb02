"""What a page shows of one row: all that a judge could see, and each result."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from tracegrade import keys
from tracegrade.assessments import as_number
from tracegrade.errors import Skip
from tracegrade.evaluation.runs.records import Row, StoredFeedback, text_of
from tracegrade.evaluation.runs.restore import bare_trace
from tracegrade.judges.prompts.evidence import outline
from tracegrade.text import as_text
from tracegrade.traces import Message, Trace
from tracegrade.traces.dialects.mlflow import TAG_PREFIX

T = TypeVar("T")

MAX_STEPS = 200  # documents, tool calls, turns or spans of one row
_LONGEST = 100_000  # characters of one text
_SHORTEST = 200


def tags_of(row: Row) -> dict[str, str]:
    """An application may have set some on its spans."""
    return bare_trace(row).info.tags if row.origin == "predicted" and TAG_PREFIX.encode() in row.spans else row.tags


def state_of(score: StoredFeedback) -> str:
    return "error" if score.error else {True: "passed", False: "failed", None: "neutral"}[score.passed]


def turn_of(row: Row, trace: Trace) -> tuple[str | None, str | None]:
    """Its inputs and outputs. Those of a recorded trace are its question and answer, where these can be read."""
    inputs, outputs = row.inputs, row.outputs
    if row.origin == "trace" and (inputs, outputs) == (trace.inputs, trace.outputs):
        inputs, outputs = trace.question or inputs, trace.answer or outputs
    return text(inputs), text(outputs)


def content_of(row: Row, trace: Trace, room: int) -> dict[str, Any]:
    """It holds nothing that a scorer said, since a review shows it before the verdict."""
    inputs, outputs = turn_of(row, trace)
    content: dict[str, Any] = {
        "number": row.position + 1,
        "traceId": row.trace_id,
        "inputs": inputs,
        "outputs": outputs,
        "expectations": text(row.expectations or None),
        "tags": tags_of(row),
        "predictError": row.predict_error,
        "noAnswer": row.no_answer,
    }
    if not row.spans:
        return content
    documents = [
        {"text": document.page_content, "place": f"{span.span_id} {index}"}
        for span, found in trace.retrievals
        for index, document in enumerate(found or ())
    ]
    calls = [
        {"name": call.name, "arguments": _json(call.arguments), "result": _json(call.result), "error": call.exception}
        for call in trace.tool_calls
    ]
    failed = {_place(score) for grade in row.grades for score in grade.scores if score.passed is False}
    most = min(MAX_STEPS, room // _SHORTEST)
    return content | {
        "history": _steps(most, [{"role": message.role, "text": _spoken(message)} for message in trace.history]),
        "documents": _steps(most, documents, lambda document: document["place"] in failed),
        "calls": _steps(most, calls, lambda call: call["error"]),
        # They mostly repeat the rest, so they get little of the room.
        "spans": fitted(_steps(most, _spans(trace), lambda span: span["failed"]), room // 5),
        "tools": text(trace.available_tools or None),
    }


def _steps(
    most: int, steps: Sequence[dict[str, Any]], failed: Callable[[Any], Any] = lambda _: False
) -> dict[str, Any]:
    """Their true count, and as many as fit, with their numbers. Failures are the last to be left out."""
    kept = sorted(sorted(range(len(steps)), key=lambda at: not failed(steps[at]))[:most])
    return {"count": len(steps), "items": [steps[at] | {"number": at + 1} for at in kept]}


def _json(value: Any) -> str | None:
    return None if value is None else as_text(value)


def _spoken(message: Message) -> str:
    calls = (f"calls {call.name}({as_text(call.arguments or '')})" for call in message.tool_calls)
    return "\n".join(filter(None, (message.content, *calls)))


def _spans(trace: Trace) -> list[dict[str, Any]]:
    """As a judge of the whole trace reads them."""
    spans = trace.data.spans
    texts = [f"{span.name} ({span.span_type})\n{span.exception or ''}".strip() for span in spans]
    with suppress(Skip):  # no span has content
        texts = [block.text for block in outline(trace)]
    return [{"text": said, "failed": span.failed} for span, said in zip(spans, texts, strict=False)]


def _place(score: StoredFeedback) -> str | None:
    """The document that it is about."""
    index = (score.metadata or {}).get(keys.CHUNK_INDEX)
    return None if index is None else f"{score.span_id} {index}"


def results_of(row: Row, trace: Trace | None = None) -> list[dict[str, Any]]:
    spans = {span.span_id: span.name for span in trace.data.spans} if trace and row.spans else {}
    results: list[dict[str, Any]] = []
    for grade in row.grades:
        skips = [(part.skip, spans.get(part.span_id)) for part in grade.parts] or [(grade.skip, None)]
        results += [
            {"name": grade.scorer, "state": "skipped", "text": reason, "span": span}
            for reason, span in skips
            if reason is not None
        ]
        # A label is about a trace or a span, so one of several values there cannot take one.
        subjects = [(score.name, score.span_id if grade.parts else None) for score in grade.scores]
        counts = Counter(subjects)
        for score, (name, span_id) in zip(grade.scores, subjects, strict=True):
            is_plain = isinstance(score.value, str) or as_number(score.value) is not None
            results.append(
                {
                    "name": name,
                    "state": state_of(score),
                    "value": score.value if is_plain else text(score.value),
                    "text": (score.error.error_message or score.error.error_code) if score.error else score.rationale,
                    "takesLabel": is_plain and counts[name, span_id] == 1,
                    "place": _place(score),
                    "spanId": span_id,
                    "span": spans.get(span_id or ""),
                }
            )
    return results


def text(value: Any) -> str | None:
    return None if value is None else text_of(value)


def fitted(shown: T, room: int) -> T:
    """With its longest texts cut, each with a mark, until all take about `room` characters."""
    lengths, limit = list(map(len, _texts(shown))), _LONGEST
    while limit > _SHORTEST and sum(min(length, limit) for length in lengths) > room:
        limit = max(_SHORTEST, limit * 3 // 4)
    return shown if max(lengths, default=0) <= limit else _cut(shown, limit)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _cut(value: Any, limit: int) -> Any:
    if isinstance(value, dict):
        # A label repeats a result's name and value, so those stay whole.
        is_labelled = value.get("takesLabel") is True
        return {key: item if is_labelled and key != "text" else _cut(item, limit) for key, item in value.items()}
    if isinstance(value, list):
        return [_cut(item, limit) for item in value]
    if isinstance(value, str) and len(value) > limit:
        return f"{value[: limit // 2]}\n[{len(value) - limit:,} characters left out]\n{value[-limit // 2 :]}"
    return value
