"""An outcome as the encoded events and attributes that it adds to spans."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec

from tracegrade import keys
from tracegrade.assessments import Feedback, as_category, as_number
from tracegrade.otlp.wire import attribute, field, fixed64
from tracegrade.scoring.base import Scorer
from tracegrade.scoring.outcome import Outcome
from tracegrade.scoring.sampling import SelectedBy, Selection, selected_by
from tracegrade.scoring.usage import ModelCall
from tracegrade.traces import Trace

ROOT = b""
MAX_TEXT = 8_000
MAX_CAUSE = 1_000
MAX_METADATA = 64
MAX_DEPTH = 10  # protobuf parsers refuse values that are nested much deeper
_SPAN, _EVENT = 9, 3  # the field number of the attributes in each


class Result(msgspec.Struct, array_like=True, gc=False):
    """One scorer's outcome on one trace, ready to splice. The journal stores these, so add fields only at the end."""

    scorer: str
    additions: dict[bytes, bytes]  # by span id, or ROOT: what to append to that span
    passed: bool | None = None
    error: str | None = None  # its code
    skip: tuple[str, str] | None = None  # its code and reason
    # These are tuples, since most are empty, and an empty list would be one more object to decode and to hold.
    values: tuple[tuple[str, float | None], ...] = ()  # each Feedback's name, and the number that it counts as
    calls: tuple[ModelCall, ...] = ()
    categories: tuple[tuple[str, str], ...] = ()  # the name and category of each Feedback that has one
    parts: "tuple[Result, ...]" = ()  # under `on_spans`, how each call ended: only `passed`, `error` and `skip`
    selected_by: SelectedBy = "sample"  # no other may enter a rate
    sample_rate: float | None = None  # the true one, of a live result in the random sample
    version: str | None = None  # of the scorer

    @property
    def each_call(self) -> "Sequence[Result]":
        return self.parts or (self,)


def encode(
    outcome: Outcome,
    trace: Trace,
    scorer: Scorer | None = None,
    selection: Selection | None = None,
    version: str | None = None,
) -> Result:
    """Without the `scorer`, results of one name roll up by the default rule."""
    result = _encoded(outcome, trace, scorer, selection, version)
    result.version, result.calls = version, tuple(outcome.calls)
    if isinstance(selection, str):
        result.selected_by = selection
    else:
        result.sample_rate = selection
    return result


def _encoded(
    outcome: Outcome, trace: Trace, scorer: Scorer | None, selection: Selection | None, version: str | None
) -> Result:
    name, root = outcome.scorer, trace.root
    if outcome.skip is not None and not outcome.parts:
        return Result(name, {ROOT: _why_unscored(outcome)}, skip=_skip(outcome))

    root_end = root.view.end if root else 0
    only = outcome.feedbacks[0] if len(outcome.feedbacks) == 1 else None
    if only and only.span_id is None and only.value is not None and not only.error:  # as usual, nothing to roll up
        addition = _event(only, root_end, name, selection, version) + _value_attribute(only.name, only.value)
        result = Result(name, {ROOT: addition}, outcome.passed, values=((only.name, as_number(only.value)),))
        if category := as_category(only.value):
            result.categories = ((only.name, category),)
        return result

    spans: dict[str | None, tuple[bytes, int]] = {}  # the id and the end of each but the root
    if outcome.parts or any(feedback.span_id for feedback in outcome.feedbacks):
        spans = {span.span_id: (span.view.span_id, span.view.end) for span in trace.data.spans if span is not root}
    encoded: dict[bytes, list[bytes]] = {ROOT: []}
    # For each span and name, the results that it rolls up, by the call that gave them.
    by_name: dict[tuple[bytes, str], dict[bytes, list[Feedback]]] = {}
    values, categories = [], []
    for span_id, call in (outcome.parts or {"": outcome}).items():
        top, _ = spans.get(span_id, (ROOT, 0))
        for feedback in call.feedbacks:
            target, end = spans.get(feedback.span_id, (ROOT, root_end))
            # The event's time is its span's end: inside the span, and the same on a replay.
            encoded.setdefault(target, []).append(_event(feedback, end, name, selection, version))
            if feedback.value is not None:
                for place in {target, top, ROOT}:  # the root rolls up the results of every span
                    by_name.setdefault((place, feedback.name), {}).setdefault(top, []).append(feedback)
            values.append((feedback.name, as_number(feedback.value)))
            if category := as_category(feedback.value):
                categories.append((feedback.name, category))
        if top != ROOT:
            encoded.setdefault(top, []).append(_why_unscored(call))

    for (target, label), calls in by_name.items():
        encoded[target].append(_value_attribute(label, _rolled_up(list(calls.values()), scorer)))
    encoded[ROOT].append(_why_unscored(outcome))
    additions = {target: b"".join(pieces) for target, pieces in encoded.items()}
    result = Result(name, additions, outcome.passed, _error(outcome), _skip(outcome), tuple(values))
    result.categories = tuple(categories)
    if parts := outcome.parts:
        result.parts = tuple(Result(name, {}, call.passed, _error(call), _skip(call)) for call in parts.values())
    return result


def _skip(outcome: Outcome) -> tuple[str, str] | None:
    return None if outcome.skip is None else (outcome.skip.code, outcome.skip.reason[:MAX_CAUSE])


def _error(outcome: Outcome) -> str | None:
    return str(error.error_code) if (error := outcome.error) else None


def _rolled_up(calls: list[list[Feedback]], scorer: Scorer | None) -> Any:
    """A scorer's own rule is for the results of one call. Across spans, one that fails is never outweighed."""
    if len(calls) == 1 and len(calls[0]) == 1:
        return calls[0][0].value
    scorer = scorer or Scorer(name=calls[0][0].name)
    each = [Feedback(call[0].name, scorer.roll_up(call)) if len(call) > 1 else call[0] for call in calls]
    return each[0].value if len(each) == 1 else Scorer.roll_up(scorer, each)


def _why_unscored(outcome: Outcome) -> bytes:
    """The attributes that say what an outcome did not score. Usually there are none."""
    name, encoded = outcome.scorer, b""
    if outcome.skip is not None:
        encoded = attribute(_SPAN, keys.SKIPPED_PREFIX + name, _capped(outcome.skip.reason, MAX_CAUSE))
    elif error := outcome.error:
        cause = _capped(str(error.error_message or error.error_code), MAX_CAUSE)
        encoded = attribute(_SPAN, keys.ERROR_PREFIX + name, cause)
    if outcome.parts and (coverage := _coverage(list(outcome.parts.values()), outcome.left_out)):
        encoded += attribute(_SPAN, keys.PARTIAL_PREFIX + name, coverage)
    return encoded


def _coverage(calls: list[Outcome], left_out: int) -> str | None:
    """Says so where the root's roll-up does not speak for every matching span."""
    missed = {
        "skipped": sum(call.skip is not None for call in calls),
        "failed": sum(call.error is not None for call in calls),
        "left out at random": left_out,
    }
    matching, unscored = len(calls) + left_out, sum(missed.values())
    if not unscored or matching == 1:
        return None
    causes = ", ".join(f"{count} {cause}" for cause, count in missed.items() if count)
    return f"scored {matching - unscored} of {matching} matching spans: {causes}"


def _event(feedback: Feedback, time_ns: int, scorer: str, selection: Selection | None, version: str | None) -> bytes:
    source = feedback.source
    head = _event_head(feedback.name, scorer, source.source_type, str(source.source_id), selection, version)
    parts = [b"\x09", fixed64(time_ns), head]
    if error := feedback.error:
        parts.append(attribute(_EVENT, keys.ERROR_TYPE, _capped(str(error.error_code), MAX_CAUSE)))
        if error.error_message:
            parts.append(attribute(_EVENT, keys.ERROR_MESSAGE, _capped(str(error.error_message), MAX_CAUSE)))
    elif isinstance(feedback.value, (list, dict)):
        parts.append(attribute(_EVENT, keys.JSON_VALUE, _capped(_json(feedback.value))))
    elif feedback.value is not None:
        parts.append(_score(_capped(feedback.value) if isinstance(feedback.value, str) else feedback.value))
    if feedback.rationale:
        parts.append(attribute(_EVENT, keys.EXPLANATION, _capped(feedback.rationale)))
    if feedback.metadata:
        for key, value in list(feedback.metadata.items())[:MAX_METADATA]:
            parts.append(attribute(_EVENT, keys.METADATA_PREFIX + key[:MAX_CAUSE], _capped(str(value))))
    return field(11, b"".join(parts))


@lru_cache(maxsize=1024)
def _event_head(
    name: str, scorer: str, source: str, source_id: str, selection: Selection | None, version: str | None
) -> bytes:
    attributes = {
        keys.NAME: name,
        keys.SOURCE: source,
        keys.SOURCE_ID: source_id,
        keys.SAMPLE_RATE: None if selection is None or isinstance(selection, str) else float(selection),
        keys.SELECTED_BY: None if selection is None else selected_by(selection),
        keys.SCORER: None if scorer == name else scorer,
        keys.SCORER_VERSION: version,
    }
    encoded = (attribute(_EVENT, key, value) for key, value in attributes.items() if value is not None)
    return field(2, keys.EVENT.encode()) + b"".join(encoded)


@lru_cache(maxsize=1024, typed=True)
def _score(value: bool | float | str) -> bytes:
    number = as_number(value)
    encoded = b"" if number is None else attribute(_EVENT, keys.VALUE, number)
    if isinstance(value, bool):
        return encoded + attribute(_EVENT, keys.LABEL, "true" if value else "false")
    return encoded + attribute(_EVENT, keys.LABEL, value) if isinstance(value, str) else encoded


def _value_attribute(name: str, value: Any) -> bytes:
    if isinstance(value, (list, dict)):
        text = _json(value)
        fits = len(text) <= MAX_TEXT and _is_shallow(value, MAX_DEPTH)
        return attribute(_SPAN, keys.EVAL_PREFIX + name, value if fits else _capped(text))
    return _scalar_attribute(name, _capped(value) if isinstance(value, str) else value)


@lru_cache(maxsize=1024, typed=True)
def _scalar_attribute(name: str, value: bool | float | str) -> bytes:
    return attribute(_SPAN, keys.EVAL_PREFIX + name, value)


def _is_shallow(value: Any, levels: int) -> bool:
    if not isinstance(value, (list, dict)):
        return True
    items = value.values() if isinstance(value, dict) else value
    return levels > 0 and all(_is_shallow(item, levels - 1) for item in items)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)  # unlike msgspec, it takes lone surrogates


def _capped(text: str, limit: int = MAX_TEXT) -> str:
    return text if len(text) <= limit else f"{text[:limit]}… [cut from {len(text):,} characters]"
