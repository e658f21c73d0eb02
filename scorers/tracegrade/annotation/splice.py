"""Adds encoded results to encoded spans."""

import time
from collections.abc import Iterable, Sequence
from hashlib import blake2s

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tracegrade import keys
from tracegrade.annotation.encode import ROOT, Result
from tracegrade.otlp.groups import Group, regroup
from tracegrade.otlp.views_pb2 import SpanHead
from tracegrade.otlp.wire import attribute
from tracegrade.traces import Trace

VERDICTS = ("fail", "pending", "error", "pass")  # the first that applies
_ENCODED_VERDICTS = {name: attribute(9, keys.VERDICT, name) for name in VERDICTS}
_UNSCORED = (keys.ERROR_PREFIX, keys.SKIPPED_PREFIX, keys.PARTIAL_PREFIX)
_MICROSECOND = 1000


def trace_verdict(results: Iterable[Result], pending: bool = False) -> str | None:
    found = "pending" if pending else None
    for result in results:
        if result.passed is False:
            return "fail"
        if result.error and found != "pending":
            found = "error"
        elif result.passed and found is None:
            found = "pass"
    return found


def additions(results: Iterable[Result], overall: str | None) -> dict[bytes, bytes]:
    """What these results and the trace's verdict add to each span: by span id, or ROOT."""
    by_span: dict[bytes, bytes] = {}
    for result in results:
        for target, addition in result.additions.items():
            by_span[target] = by_span.get(target, b"") + addition
    if overall:
        by_span[ROOT] = by_span.get(ROOT, b"") + _ENCODED_VERDICTS[overall]
    return by_span


def splice(span: bytes, addition: bytes) -> bytes:
    """The span with `addition` added, and no attribute key twice."""
    if span.find(b"eval.") < 0 and span.find(b"tracegrade.") < 0:
        return span + addition
    old, new = Span.FromString(span), Span.FromString(addition)
    added = {pair.key: pair.value for pair in new.attributes}
    named = [{pair.key: pair.value.string_value for pair in event.attributes} for event in new.events]
    scorers = {event.get(keys.SCORER, event.get(keys.NAME, "")) for event in named}
    scorers.update(key.removeprefix(keys.EVAL_PREFIX) for key in added if key.startswith(keys.EVAL_PREFIX))
    outdated = added.keys() | {prefix + name for name in scorers for prefix in _UNSCORED}
    earlier = next((pair.value.string_value for pair in old.attributes if pair.key == keys.VERDICT), None)
    for index in reversed(range(len(old.attributes))):
        if old.attributes[index].key in outdated:
            del old.attributes[index]
    # Where another collector scored the trace first, the worse verdict wins. Its "error" no longer counts once each
    # scorer that failed there has a result from here.
    stands = earlier != "error" or any(pair.key.startswith(keys.ERROR_PREFIX) for pair in old.attributes)
    if keys.VERDICT in added and earlier in VERDICTS and stands:
        added[keys.VERDICT].string_value = min(earlier, added[keys.VERDICT].string_value, key=VERDICTS.index)
    return old.SerializeToString() + new.SerializeToString()


def evaluation_span(parent: bytes, addition: bytes, identity: Iterable[str]) -> bytes:
    """A child that carries `addition` for a span that has already left. Its id follows from `identity`."""
    head = SpanHead.FromString(parent)
    seed = b"\0".join([head.trace_id, head.span_id, *(part.encode(errors="replace") for part in sorted(identity))])
    # Jaeger warns of a child outside its parent, and of one that takes no time.
    start = max(head.start_time_unix_nano, head.end_time_unix_nano - _MICROSECOND)
    span = Span(
        trace_id=head.trace_id,
        span_id=blake2s(seed, digest_size=8).digest(),
        parent_span_id=head.span_id,
        flags=head.flags & 0xFF | 0x100,
        name=keys.EVALUATION_SPAN,
        kind=Span.SPAN_KIND_INTERNAL,
        start_time_unix_nano=start,
        end_time_unix_nano=min(start + _MICROSECOND, 2**64 - 1),
    )
    scored_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    return span.SerializeToString() + attribute(9, keys.SCORED_AT, scored_at) + addition


def annotate_trace(trace: Trace, results: Sequence[Result], *, late: Sequence[str] | None = None) -> list[Group]:
    """The spans of a whole trace with the results on them.

    With `late`, only `evaluation` spans, for a trace that the backend already has; it sets their ids apart
    from those of other results of the same scorers.
    """
    by_span = additions(results, trace_verdict(results))
    spans = []
    for span in trace.data.spans:
        addition = by_span.get(ROOT if span is trace.root else bytes.fromhex(span.span_id))
        if late is None:
            spans.append((span.origin, splice(span.raw, addition) if addition else span.raw))
        elif addition:
            spans.append(
                (span.origin, evaluation_span(span.raw, addition, [*late, *(each.scorer for each in results)]))
            )
    return regroup(spans)
