from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tracegrade.otlp.groups import Origin, pack, scope_named, split_lazily
from tracegrade.otlp.validation import trace_ids_of
from tracegrade_collector.feedback.roots import RootFinder


@st.composite
def spans(draw):
    """Of three traces, in any order. Span 1 is the root. A trace state moves the parent's id from its usual place."""
    made = [
        Span(
            trace_id=bytes([trace]) * 16,
            span_id=bytes([number]) * 8,
            parent_span_id=b"" if number == 1 else b"\x01" * 8,
            trace_state=draw(st.sampled_from(["", "", "a=b"])),
            start_time_unix_nano=draw(st.sampled_from([0, trace, trace])),
            end_time_unix_nano=draw(st.sampled_from([0, 10 * trace, 10 * trace])),
        )
        for trace in (1, 2, 3)
        for number in (1, 2, 3)
    ]
    return [(draw(st.sampled_from("aaab")), span) for span in draw(st.permutations(made))]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(spans())
def test_each_finished_root_is_found_with_its_own_times_wherever_it_stands(spans):
    payload = pack((Origin(b"", scope_named(scope)), span.SerializeToString()) for scope, span in spans)
    trace_ids, found = trace_ids_of(payload), []
    RootFinder(found.extend).see(split_lazily(payload), len(payload), trace_ids, set(trace_ids), set(trace_ids))
    assert sorted((root.trace_id, root.span_id, root.start, root.end) for root in found) == sorted(
        (span.trace_id, span.span_id, span.start_time_unix_nano, span.end_time_unix_nano)
        for _, span in spans
        if span.end_time_unix_nano and not span.parent_span_id
    )
