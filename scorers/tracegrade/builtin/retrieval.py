"""Judges of what retriever spans found."""

from collections.abc import Sequence
from typing import Any, ClassVar

from tracegrade import keys
from tracegrade.assessments import Feedback
from tracegrade.builtin.labelled import NeedsExpectations
from tracegrade.judges.base import Plan, YesNoJudge, groundedness_plan
from tracegrade.judges.prompts import evidence, questions
from tracegrade.judges.prompts.evidence import Retrieved, all_texts
from tracegrade.judges.prompts.layout import Block, Question, numbered
from tracegrade.judges.prompts.reply import Verdict, metadata
from tracegrade.judges.prompts.results import per_document
from tracegrade.scoring.case import Case

DOCUMENTS_A_CALL = 50  # the verdicts on more would not fit in a reply


class RetrievalGroundedness(YesNoJudge):
    """Do the documents, with tool results and what the user has said, support every statement in the response?"""

    name: str = "retrieval_groundedness"

    def plan(self, case: Case) -> Plan:
        found, support = evidence.grounds(case.need("trace"))
        request, response = case.need("question"), case.need("answer")
        plan = groundedness_plan(self, request, response, support, span_id=_only_span(found, case))
        return Plan(plan.questions, lambda verdicts: [plan.conclude(verdicts)])


class RetrievalSufficiency(NeedsExpectations):
    """Do the documents, taken together, hold enough to reach `expected_facts` or `expected_response`?"""

    name: str = "retrieval_sufficiency"

    def plan(self, case: Case) -> Plan:
        found, labels = evidence.retrievals(case.need("trace"), whole=True), evidence.expectations(case)
        facts = labels.get("expected_facts")
        expected = None if facts else labels.get("expected_response")
        question = questions.sufficient(case.need("question"), all_texts(found), facts, expected)
        return Plan([question], lambda verdicts: [self.feedback(verdicts[0], span_id=_only_span(found, case))])


class RetrievalRelevance(YesNoJudge):
    """Does each document bear on the request? A trace fails only when none does, since a stray one is normal."""

    name: str = "retrieval_relevance"
    runs_locally: ClassVar[bool] = True
    can_align: ClassVar[bool] = False

    def plan(self, case: Case) -> Plan:
        found = evidence.retrievals(case.need("trace"), whole=False)
        texts = all_texts(found)
        batches = [texts[start : start + DOCUMENTS_A_CALL] for start in range(0, len(texts), DOCUMENTS_A_CALL)]
        asked = [
            Question(
                [Block("request", case.need("question")), *numbered("document", batch)],
                "For each document on its own: does it hold information that helps to answer the request, at least in "
                "part? Ignore whether it is accurate. Say no if it only shares the topic.",
                per_document(len(batch)),
            )
            for batch in batches
        ]
        return Plan(asked, lambda verdicts: self._feedbacks(found, verdicts))

    def _feedbacks(self, found: list[Retrieved], verdicts: Sequence[Verdict]) -> list[Feedback]:
        by_text = dict(zip(all_texts(found), (one for verdict in verdicts for one in verdict.value), strict=True))
        source = self.assessment_source
        feedbacks: list[Feedback] = []
        spent = metadata(source.source_id, verdicts)
        # Tokens stand on the first result alone, so that their sum is what was spent.
        described = {key: value for key, value in spent.items() if not key.endswith("_tokens")}
        for span_id, documents in found:
            chunks = [self.feedback(_of_document(*by_text[text]), span_id=span_id) for text in documents.values()]
            for index, chunk in zip(documents, chunks, strict=True):
                chance = {key: value for key, value in (chunk.metadata or {}).items() if key == "probability"}
                chunk.metadata = described | chance | {keys.CHUNK_INDEX: index}
            if chunks:
                share = sum(chunk.value == "yes" for chunk in chunks) / len(chunks)
                precision = Feedback(f"{self.name}/precision", share, source=source, span_id=span_id)
                precision.metadata = dict(described if feedbacks else spent)
                feedbacks += [precision, *chunks]
        return feedbacks

    def passes(self, feedback: Feedback) -> bool | None:
        return None if feedback.name.endswith("/precision") else super().passes(feedback)

    def passes_overall(self, feedbacks: list[Feedback]) -> bool | None:
        verdicts = set(map(self.passes, feedbacks))
        return True if True in verdicts else False if False in verdicts else None

    def roll_up(self, feedbacks: list[Feedback]) -> Any:
        if isinstance(feedbacks[0].value, str):
            return max(feedbacks, key=lambda feedback: bool(self.passes(feedback))).value
        return super().roll_up(feedbacks)


def _of_document(value: str, rationale: str | None, probability: float | None = None) -> Verdict:
    return Verdict(value, rationale, probability=probability)


def _only_span(found: list[Retrieved], case: Case) -> str | None:
    """A verdict on a sub-agent belongs on the sub-agent's span."""
    return found[0].span_id if len(found) == 1 and case.span is None else None
