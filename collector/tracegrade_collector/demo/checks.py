"""The demo's scorers. With a model, RetrievalGroundedness does the first one's job properly."""

import re

from tracegrade import Feedback, PIIDetection, Trace, scorer


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w{4,}", text.lower()))


@scorer
def grounded(outputs: str, trace: Trace) -> Feedback:
    if not trace.documents:
        return Feedback(value="no", rationale="The search found nothing, so the bot guessed.")
    sources = _words(" ".join(document.page_content for document in trace.documents))
    if invented := _words(outputs) - sources:
        return Feedback(value="no", rationale=f"The answer adds what no document says: {', '.join(sorted(invented))}.")
    return Feedback(value="yes", rationale="Every word of the answer is in the retrieved documents.")


@scorer(pass_if=lambda count: count <= 40)
def word_count(outputs: str) -> int:
    return len(outputs.split())


no_pii = PIIDetection()
