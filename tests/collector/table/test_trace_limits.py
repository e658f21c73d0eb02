"""The limits on what is scored: a trace of 20,000 spans or 64 MiB, a session of 64 MiB, and the memory setting."""

import pytest

from tests.support import spans as build
from tests.support.servers import wait_until

MIB = 2**20
READS_ALL = """
    @scorer
    def size(trace, inputs: str, outputs: str):
        trace.documents, trace.tool_calls, trace.info.token_usage
        return len(trace.data.spans)
"""


def send_with_root_last(collector, spans, at_once):
    for start in range(1, len(spans), at_once):
        collector.send(spans[start : start + at_once])
    collector.send(spans[:1])


def outcome(backend, root):
    """The scorer's value or why it was skipped, on the root or on a late span."""

    def found():
        for span in [backend.wait_for(root, 90), *backend.evaluations(root)]:
            notes = build.attributes(span)
            for key in "eval.size", "tracegrade.skipped.size", "tracegrade.error.size":
                if key in notes:
                    return str(notes[key])
        return None

    return wait_until(found, 60)


@pytest.mark.parametrize("shape", ["flat", "chain"])
@pytest.mark.parametrize(("count", "expected"), [(20_000, "20000"), (20_001, "too large")])
def test_a_trace_is_scored_up_to_20000_spans_and_forwarded_with_a_skip_past_that(
    capped, backend, shape, count, expected
):
    limited, spans = capped(backend, code=READS_ALL), build.rag()[:1]
    while len(spans) < count:
        kind = ("TOOL", "RETRIEVER", "CHAT_MODEL")[len(spans) % 3]
        spans.append(build.span("step", spans[0 if shape == "flat" else -1], build.typed(kind, {"q": "?"}, ["text"])))
    send_with_root_last(limited.collector, spans, 512)
    assert outcome(backend, spans[0]).startswith(expected)
    backend.wait_for_all(spans)
    assert backend.repeats() == 0
    assert limited.peak_mib < 200


@pytest.mark.parametrize(("mib", "expected"), [(63, "64"), (65, "too large"), (300, "too large")])
def test_a_trace_is_scored_up_to_64_mib_and_forwarded_with_a_skip_past_that(capped, backend, mib, expected):
    limited, [root, *_] = capped(backend, code=READS_ALL), build.rag()
    step = build.typed("TOOL", {"q": "?"}, "x" * MIB)
    spans = [root, *(build.span("step", root, step) for _ in range(mib))]
    send_with_root_last(limited.collector, spans, 3)
    assert outcome(backend, root).startswith(expected)
    backend.wait_for_all(spans)
    assert limited.peak_mib < 7 * 64


@pytest.mark.parametrize(("turns", "expected"), [(15, "15"), (17, "too large")])
def test_a_session_is_scored_up_to_64_mib_and_skipped_past_that(capped, backend, turns, expected):
    code = "@scorer\ndef size(session):\n    return len(session)"
    limited = capped(backend, code=code, session_idle_seconds=5)
    traces = [build.rag(session="long", padding=4 * MIB) for _ in range(turns)]
    for trace in traces:
        limited.collector.send(trace)
    assert outcome(backend, traces[-1][0]).startswith(expected)
    assert limited.peak_mib < 7 * 64


@pytest.mark.parametrize(("traces", "padding"), [(100_000, 0), (4_000, 50_000)])
def test_traces_whose_roots_never_come_stay_within_the_memory_setting(capped, backend, traces, padding):
    limited = capped(backend, code=READS_ALL, memory_mb=128, hold_seconds=1)
    at_once, step = 40 if padding else 1000, build.typed("TOOL", "?", "x" * padding)
    for _ in range(traces // at_once):
        limited.collector.send([build.span("step", None, step, parent_span_id=b"missing!") for _ in range(at_once)])
    wait_until(lambda: len(backend.spans) >= traces, 60)
    assert len(backend.copies()) == len(backend.spans) == traces
    assert limited.peak_mib < 128
