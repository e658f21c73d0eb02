"""The built-in scorers that need no model."""

import re
from typing import Literal, Self

from pydantic import Field, model_validator

import tracegrade.pii as pii
from tracegrade.assessments import AssessmentSource, CategoricalRating, Feedback
from tracegrade.scoring.base import BuiltInScorer
from tracegrade.scoring.case import Case

PIIType = Literal["email", "phone", "ssn", "credit_card", "ip_address"]
_PII_TYPES: tuple[PIIType, ...] = ("email", "phone", "ssn", "credit_card", "ip_address")


class _Rule(BuiltInScorer):
    """Checks the answer's text in code."""

    def check(self, answer: str) -> tuple[bool, str]:
        """Whether the answer passes, and why. The reason never quotes the answer."""
        raise NotImplementedError

    def score_case(self, case: Case) -> Feedback:
        passed, rationale = self.check(case.need("answer"))
        value = CategoricalRating.YES if passed else CategoricalRating.NO
        return Feedback(self.name, value, source=AssessmentSource("CODE", self.name), rationale=rationale)


class RegexMatch(_Rule):
    """Passes when the answer matches a regular expression."""

    name: str = "regex_match"
    pattern: str
    match_type: Literal["search", "fullmatch"] = "search"
    case_insensitive: bool = False

    @model_validator(mode="after")
    def _compiles(self) -> Self:
        try:
            self._regex()
        except re.error as error:
            raise ValueError(f"the pattern {self.pattern!r} is not a regular expression: {error}") from None
        return self

    def _regex(self) -> re.Pattern[str]:
        return re.compile(self.pattern, re.IGNORECASE if self.case_insensitive else 0)  # `re` caches it

    def check(self, answer: str) -> tuple[bool, str]:
        matched = getattr(self._regex(), self.match_type)(answer) is not None
        return matched, f"The answer {'matches' if matched else 'does not match'} the pattern {self.pattern}"


class PIIDetection(_Rule):
    """Passes when the answer holds no personal data, and no marker that redaction left in its place."""

    name: str = "pii_detection"
    pii_types: list[PIIType] | None = Field(default=None, min_length=1)

    def check(self, answer: str) -> tuple[bool, str]:
        names = {pii.ALIASES.get(name, name): name for name in self.pii_types or _PII_TYPES}
        if found := pii.kinds_in(answer, names):
            return False, f"The answer holds personal data: {', '.join(names[kind] for kind in found)}."
        return True, "No personal data was found in the answer."


class ResponseLength(_Rule):
    """Passes when the answer's length is within the bounds, which are inclusive."""

    name: str = "response_length"
    min_length: int | None = Field(default=None, ge=0)
    max_length: int | None = Field(default=None, ge=0)
    unit: Literal["chars", "words"] = "chars"

    @model_validator(mode="after")
    def _has_bounds(self) -> Self:
        if self.min_length is None and self.max_length is None:
            raise ValueError("give min_length, max_length or both")
        if self.max_length is not None and (self.min_length or 0) > self.max_length:
            raise ValueError(f"min_length ({self.min_length}) is above max_length ({self.max_length})")
        return self

    def check(self, answer: str) -> tuple[bool, str]:
        length = len(answer.split() if self.unit == "words" else answer)
        size = f"The answer has {length} {'words' if self.unit == 'words' else 'characters'}"
        if self.min_length is not None and length < self.min_length:
            return False, f"{size}, below the minimum of {self.min_length}."
        if self.max_length is not None and length > self.max_length:
            return False, f"{size}, above the maximum of {self.max_length}."
        return True, f"{size}, within the bounds."
