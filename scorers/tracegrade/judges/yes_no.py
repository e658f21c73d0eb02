"""Judges that answer in the shared yes/no schema."""

from collections.abc import Sequence
from typing import Any, Literal

from tracegrade.assessments import AssessmentSource, CategoricalRating, Feedback
from tracegrade.errors import ConfigError, Skip
from tracegrade.judges.base import Judge, Plan
from tracegrade.judges.prompts import questions
from tracegrade.judges.prompts.layout import Block
from tracegrade.judges.prompts.reply import Verdict
from tracegrade.judges.prompts.results import SKIP


class YesNoJudge(Judge):
    """Gives yes or no. The model may also say that there is nothing to judge, which is a skip."""

    def feedback(self, verdict: Verdict, **fields: Any) -> Feedback:
        if verdict.value == SKIP:
            raise Skip("the model found nothing to judge, such as a refusal with no claims", "nothing_to_judge")
        feedback = super().feedback(verdict, **fields)
        feedback.value = CategoricalRating(verdict.value)
        return feedback

    @property
    def feedback_value_type(self) -> Any:
        return Literal["yes", "no"]


def guidelines_plan(judge: Judge, rules: str | Sequence[str], *blocks: Block, subject: str = "the record") -> Plan:
    listed = checked_rules(rules)
    return Plan(
        [questions.obeys(listed, *blocks, subject=subject)],
        lambda verdicts: judge.feedback(verdicts[0], metadata={"guideline": "\n".join(listed)}),
    )


def checked_rules(rules: Any) -> list[str]:
    listed = [rules] if isinstance(rules, str) else rules
    if not isinstance(listed, list | tuple) or not listed or not all(isinstance(r, str) and r.strip() for r in listed):
        raise ConfigError("`guidelines` takes a rule or a list of rules, each as text that is not empty.")
    return list(listed)


def groundedness_plan(judge: Judge, request: Any, response: Any, evidence: Sequence[Block], **fields: Any) -> Plan:
    evidence = [block for block in evidence if block.text.strip()]

    def conclude(verdicts: Sequence[Verdict]) -> Feedback:
        if not evidence and verdicts[0].value == "yes":
            raise Skip("nothing was retrieved, and the model found no claim that needs support", "nothing_to_judge")
        return judge.feedback(verdicts[0], **fields)

    return Plan([questions.grounded(request, response, evidence)], conclude)


def decided_in_code(judge: Judge, passed: bool, rationale: str) -> Plan:
    """A verdict that code reached, with no model call."""
    value, source = CategoricalRating("yes" if passed else "no"), AssessmentSource("CODE", judge.name)
    return Plan([], lambda _: Feedback(judge.name, value, source=source, rationale=rationale))
