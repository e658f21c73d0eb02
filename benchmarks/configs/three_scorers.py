"""Three code scorers, which between them read a trace's question, answer and documents."""

from tracegrade import Feedback, Trace, scorer


@scorer
def concise(outputs: str) -> bool:
    return len(outputs.split()) <= 120


@scorer
def on_topic(inputs: str, outputs: str) -> float:
    asked = set(inputs.lower().split())
    return len(asked.intersection(outputs.lower().split())) / len(asked)


@scorer
def has_context(trace: Trace) -> Feedback:
    found = sum(bool(document.page_content) for document in trace.documents)
    return Feedback(value=found > 0, rationale=f"{found} documents have text.")
