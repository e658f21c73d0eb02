"""The work of `three_scorers.py`, where one trace in twenty fails with a rationale as long as a judge's."""

from tracegrade import Feedback, Trace, scorer

_RATIONALE = (
    "The answer gives a deadline and a fee that none of the {} retrieved documents mention. The documents cover "
    "shipping only, so the claims about refunds cannot be traced to them, and the answer is not grounded."
)


@scorer
def concise(outputs: str) -> bool:
    return len(outputs.split()) <= 1000


@scorer
def on_topic(inputs: str, outputs: str) -> float:
    asked = set(inputs.lower().split())
    return len(asked.intersection(outputs.lower().split())) / len(asked)


@scorer
def grounded(trace: Trace) -> Feedback:
    found = sum(bool(document.page_content) for document in trace.documents)
    if int(trace.trace_id[-4:], 16) % 20:
        return Feedback(value=True, rationale=f"{found} documents have text.")
    return Feedback(value=False, rationale=_RATIONALE.format(found))
