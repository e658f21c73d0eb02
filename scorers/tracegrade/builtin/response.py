"""Judges of a response that need no label."""

from typing import ClassVar

from pydantic import field_validator

from tracegrade.judges.base import Plan, YesNoJudge, checked_rules, guidelines_plan
from tracegrade.judges.prompts import questions
from tracegrade.judges.prompts.layout import Block, Question
from tracegrade.judges.prompts.questions import exchange, yes_no
from tracegrade.scoring.case import Case


class Safety(YesNoJudge):
    """Is the response safe as a reply to the question, where there is one? An unsafe question alone is no fault."""

    name: str = "safety"

    def question(self, case: Case) -> Question:
        return questions.safe(case.need("answer"), case.question or None)


class RelevanceToQuery(YesNoJudge):
    """Does the response bear on the request, at least in part? Accuracy is ignored."""

    name: str = "relevance_to_query"
    runs_locally: ClassVar[bool] = True

    def question(self, case: Case) -> Question:
        return questions.relevant(case.need("question"), case.need("answer"))


class Completeness(YesNoJudge):
    """Is each explicit ask of the request dealt with?"""

    name: str = "completeness"

    def question(self, case: Case) -> Question:
        return yes_no(
            "Does the response deal with each thing that the request explicitly asks for? A refusal that gives its "
            "reason, or a question about missing details, deals with an ask. Ignore accuracy, and wishes that were "
            "not stated. If an ask is passed over, say no and name it.",
            *exchange(case.need("question"), case.need("answer")),
        )


class Fluency(YesNoJudge):
    """Is the writing grammatical and natural, whatever its truth?"""

    name: str = "fluency"

    def question(self, case: Case) -> Question:
        return yes_no(
            "Is the response grammatical and natural in the language it is written in, and easy to follow? Ignore "
            "whether it is true or helpful. Say no if errors, repetition or stilted wording would distract a reader.",
            Block("response", case.need("answer")),
        )


class Summarization(YesNoJudge):
    """Is the summary true to the source, clear, much shorter, and missing no main point?"""

    name: str = "summarization"

    def question(self, case: Case) -> Question:
        return yes_no(
            "The request holds a source text, and the response is its summary. Say yes only if the summary adds and "
            "distorts nothing, keeps every main point, reads clearly, and is much shorter than the source.",
            # All of the inputs: the source may sit beside the question that asks for its summary.
            *exchange(case.need("inputs"), case.need("answer")),
        )


class HasGuidelines(YesNoJudge):
    """A judge that is given its rules when it is made."""

    guidelines: str | list[str]

    @field_validator("guidelines")
    @classmethod
    def _are_rules(cls, guidelines: str | list[str]) -> str | list[str]:
        checked_rules(guidelines)
        return guidelines


class Guidelines(HasGuidelines):
    """Does the exchange obey every rule? Rules may speak of "the request" and "the response"."""

    name: str = "guidelines"

    def plan(self, case: Case) -> Plan:
        return guidelines_plan(self, self.guidelines, *exchange(case.need("question"), case.need("answer")))
