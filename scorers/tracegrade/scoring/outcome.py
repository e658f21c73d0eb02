"""What one scorer call came to: scored, skipped or failed. The three are never confused."""

from collections.abc import Iterable, Sequence

import msgspec

from tracegrade.assessments import AssessmentError, AssessmentSource, Feedback
from tracegrade.errors import Skip
from tracegrade.scoring.usage import ModelCall

SCORER_ERROR = "SCORER_ERROR"


class Outcome(msgspec.Struct):
    """Skipped if `skip` is set, failed if `error` is, otherwise scored. A Feedback with an error has no value."""

    scorer: str
    feedbacks: Sequence[Feedback] = ()
    passed: bool | None = None
    skip: Skip | None = None
    calls: Sequence[ModelCall] = ()

    @classmethod
    def failed(cls, scorer: str, cause: BaseException | str, source: AssessmentSource | None = None) -> "Outcome":
        if isinstance(cause, str):
            error = AssessmentError(SCORER_ERROR, cause)
        else:
            error = AssessmentError.from_exception(cause, SCORER_ERROR)
            error.error_message = f"{type(cause).__name__}: {error.error_message}"
        return cls(scorer, [Feedback(scorer, error=error, source=source or AssessmentSource("CODE", scorer))])

    @classmethod
    def timed_out(cls, scorer: str, seconds: float) -> "Outcome":
        return cls.failed(scorer, timeout_message(seconds))

    @property
    def error(self) -> AssessmentError | None:
        for feedback in self.feedbacks:
            if feedback.error:
                return feedback.error
        return None


def timeout_message(seconds: float) -> str:
    return f"timed out after {seconds:g} s. Raise the scorer's `timeout`, or TRACEGRADE_SCORER_TIMEOUT_SECONDS."


class NameOwners:
    """Keeps two scorers from writing one Feedback name on one trace. A scorer always owns its own name."""

    def __init__(self, scorers: Iterable[str]) -> None:
        self._owners = {scorer: scorer for scorer in scorers}

    def claim(self, scorer: str, names: Iterable[str]) -> Outcome | None:
        """None if the scorer may use these names, otherwise the error to record in place of its results."""
        for name in names:
            owner = self._owners.setdefault(name, scorer)
            if owner != scorer:
                return Outcome.failed(scorer, f"the Feedback name {name!r} is also used by {owner!r}. Rename one.")
        return None
