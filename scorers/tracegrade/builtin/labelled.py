"""Judges that compare a response with its expectations."""

import math

from tracegrade.errors import Skip
from tracegrade.judges.base import Plan, YesNoJudge, decided_in_code, guidelines_plan
from tracegrade.judges.prompts import questions
from tracegrade.judges.prompts.evidence import expectations
from tracegrade.judges.prompts.layout import Block, Question
from tracegrade.scoring.case import Case
from tracegrade.text import compact


class NeedsExpectations(YesNoJudge):
    """A judge that skips every case without ground truth."""

    def _needs_expectations(self) -> bool:
        return True


class Correctness(NeedsExpectations):
    """Does the response back up everything in `expected_facts` or `expected_response`?"""

    name: str = "correctness"

    def question(self, case: Case) -> Question:
        labels = expectations(case)
        return questions.correct(
            case.need("question"), case.need("answer"), labels.get("expected_facts"), labels.get("expected_response")
        )


class Equivalence(NeedsExpectations):
    """Does the response have the meaning and the format of `expected_response`?"""

    name: str = "equivalence"

    def plan(self, case: Case) -> Plan:
        if (expected := expectations(case).get("expected_response")) is None:
            raise Skip("no expectations: give expected_response", "no_expectations")
        answer, outputs = case.need("answer"), case.outputs
        if isinstance(outputs, int | float) and isinstance(expected, int | float):
            same = math.isclose(outputs, expected, rel_tol=1e-9)
            return decided_in_code(self, same, f"The response is {outputs}, and {expected} was expected.")
        # A structured label is compared with the whole value, not with the text that was found in it.
        given = compact(outputs) if isinstance(expected, dict | list) and outputs is not None else answer
        if given == compact(expected):
            return decided_in_code(self, True, "The response is identical to the expected one.")
        question = questions.yes_no(
            "Is the response equivalent to the expected block? It must mean the same, adding and omitting nothing of "
            "substance, and have the same format, such as prose, a list or JSON with the same fields. "
            "Wording may differ.",
            Block("response", given),
            Block("expected", compact(expected)),
        )
        return Plan([question], lambda verdicts: self.feedback(verdicts[0]))


class ExpectationsGuidelines(NeedsExpectations):
    """Does the exchange obey every rule in its own `guidelines` label?"""

    name: str = "expectations_guidelines"

    def plan(self, case: Case) -> Plan:
        if not (rules := expectations(case).get("guidelines")):
            raise Skip("no expectations: give guidelines", "no_expectations")
        return guidelines_plan(self, rules, *questions.exchange(case.need("question"), case.need("answer")))
