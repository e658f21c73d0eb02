"""What one scorer call came to: scored, skipped or failed. The three are never confused."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from tracegrade import keys
from tracegrade.assessments import DEFAULT_NAME, AssessmentError, AssessmentSource, Feedback
from tracegrade.errors import Skip
from tracegrade.scoring.foreign import converted
from tracegrade.scoring.usage import ModelCall

SCORER_ERROR = "SCORER_ERROR"
_PLAIN = (bool, int, float, str)


class Outcome(msgspec.Struct):
    """Skipped if `skip` is set, failed if `error` is, otherwise scored. A Feedback with an error has no value.

    Under `on_spans` it sums up a call for each span, so an error can stand beside a verdict.
    """

    scorer: str
    feedbacks: Sequence[Feedback] = ()
    passed: bool | None = None
    skip: Skip | None = None
    calls: Sequence[ModelCall] = ()
    parts: "dict[str, Outcome] | None" = None  # each span's own outcome, by its id
    left_out: int = 0  # the matching spans that got no call

    @classmethod
    def failed(cls, scorer: str, cause: BaseException | str, source: AssessmentSource | None = None) -> "Outcome":
        if isinstance(cause, str):
            error = AssessmentError(SCORER_ERROR, cause)
        else:
            error = AssessmentError.from_exception(cause, SCORER_ERROR)
            error.error_message = f"{type(cause).__name__}: {error.error_message}"
        return cls(scorer, [Feedback(scorer, error=error, source=source or AssessmentSource("CODE", scorer))])

    @classmethod
    def timed_out(cls, scorer: str, seconds: float | None, calls: Sequence[ModelCall] = ()) -> "Outcome":
        return msgspec.structs.replace(cls.failed(scorer, timeout_message(seconds or 0)), calls=calls)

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


class _NotFinite(ValueError):
    pass


def as_feedbacks(returned: Any, scorer: str) -> list[Feedback]:
    """New Feedback objects, so that one a scorer returns again and again is never changed. Raises on a bad form."""
    if isinstance(returned, Feedback):
        return [_checked(returned, scorer)]
    if returned is None:
        return []
    if isinstance(returned, _PLAIN) or _is_numpy_scalar(returned):
        return [_with_value(Feedback(scorer, source=AssessmentSource("CODE", scorer)), returned)]
    items = list(map(converted, returned if isinstance(returned, list) else [returned]))
    if all(isinstance(item, Feedback) for item in items):
        feedbacks = [_checked(item, scorer) for item in items]
        _refuse_repeats(feedbacks)
        return feedbacks
    if isinstance(returned, dict):
        raise TypeError(
            "a scorer cannot return a dict. Return [Feedback(name=..., value=...), ...] for several results, "
            "or Feedback(value={...}) for one."
        )
    kind = "list of plain values" if isinstance(returned, list) else type(returned).__name__
    raise TypeError(f"a scorer returns a bool, number, string, Feedback, list of Feedback or None, not a {kind}.")


def _checked(given: Feedback, scorer: str) -> Feedback:
    if not isinstance(given.name, str) or not given.name or not given.name.isprintable():
        raise TypeError(
            f"a Feedback's name is printable text, not {given.name!r}. Pass the value as Feedback(value=...)."
        )
    if not isinstance(given.source, AssessmentSource):
        raise TypeError(f"a Feedback's source is an AssessmentSource, not {type(given.source).__name__}.")
    feedback = Feedback.__new__(Feedback)
    vars(feedback).update(vars(given))
    feedback.name = scorer if given.name == DEFAULT_NAME else given.name
    feedback.value = None
    if given.metadata:
        feedback.metadata = {str(key): str(value) for key, value in given.metadata.items()}
    if given.rationale is not None:
        feedback.rationale = str(given.rationale)
    return feedback if given.error else _with_value(feedback, given.value)


def _with_value(feedback: Feedback, value: Any) -> Feedback:
    try:
        feedback.value = _plain(value)
    except _NotFinite:
        message = "the value is NaN or infinite. Return None when there is nothing to score."
        feedback.error = AssessmentError("INVALID_SCORER_VALUE", message)
    return feedback


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        if not math.isfinite(value):
            raise _NotFinite
        return float(value)
    if isinstance(value, int) and value.bit_length() > 1023:
        raise _NotFinite
    if value is None or type(value) in _PLAIN:
        return value
    if _is_numpy_scalar(value):
        return _plain(value.item())
    if isinstance(value, (str, int)):
        return value
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _plain(item) for key, item in value.items()}
    raise TypeError(
        f"a Feedback's value is a bool, number or string, or a list or string-keyed dict of those, "
        f"not a {type(value).__name__}."
    )


def _is_numpy_scalar(value: Any) -> bool:
    return type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0


def _refuse_repeats(feedbacks: list[Feedback]) -> None:
    seen = set()
    for feedback in feedbacks:
        key = feedback.name, feedback.span_id, (feedback.metadata or {}).get(keys.CHUNK_INDEX)
        if key in seen:
            raise ValueError(
                f"two Feedbacks are named {feedback.name!r}. Give each its own name, span_id or "
                f"metadata[{keys.CHUNK_INDEX!r}]."
            )
        seen.add(key)
