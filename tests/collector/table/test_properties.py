"""What holds for any order and batching of a trace's spans."""

from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tests.support.spans import assessments, attributes, rag, request, span, typed

CHECKS = """
@scorer
def outline(trace):
    return " ".join(span.name for span in trace.data.spans)

@scorer
def per_retriever(trace):
    return [Feedback(value=len(span.outputs), span_id=span.span_id) for span in trace.search_spans("RETRIEVER")]

@scorer
def echo(inputs: str, outputs: str):
    return f"{inputs} {outputs}"
"""
UNKNOWN_FIELD = b"\xfa\x06\x03new"  # field 111


def six_spans():
    root, retriever, llm = rag()
    llm.start_time_unix_nano += 5000
    tool = span("lookup", llm, typed("TOOL", {"id": 1}, "found"), flags=0x101, trace_state="ot=th:8")
    query = span("SELECT", tool, {"db.system": "sqlite"}, dropped_events_count=2, events=[{"name": "retry"}])
    embed = Span.FromString(span("embed", retriever, typed("EMBEDDING")).SerializeToString() + UNKNOWN_FIELD)
    return [root, retriever, llm, tool, query, embed]


def without_our_additions(got):
    ours = ("eval.", "tracegrade.")
    bare = Span.FromString(got.SerializeToString())
    del bare.attributes[:], bare.events[:]
    bare.attributes.extend(pair for pair in got.attributes if not pair.key.startswith(ours))
    bare.events.extend(event for event in got.events if event.name != "gen_ai.evaluation.result")
    return bare.SerializeToString()


def test_any_order_and_batching_gives_the_same_results_and_changes_nothing_else(serve, backend):
    collector = serve(backend, code=CHECKS, settle_seconds=600)
    sent = []

    @settings(max_examples=60, deadline=None, derandomize=True, database=None)
    @given(
        st.lists(st.integers(0, 5), max_size=3).flatmap(lambda repeats: st.permutations([*range(6), *repeats])),
        st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=9, max_size=9),
    )
    def send(order, batches):
        sent.append(trace := six_spans())
        for size, over_grpc in batches:
            batch, order = [trace[index] for index in order[:size]], order[size:]
            if batch:
                collector.export(request(batch)) if over_grpc else collector.send(batch)

    send()
    assert collector.stop() == 0
    assert (len(backend.spans), backend.repeats()) == (6 * len(sent), 0)
    outcomes = []
    for trace in sent:
        got = [backend.wait_for(each) for each in trace]
        assert [without_our_additions(each) for each in got] == [each.SerializeToString() for each in trace]
        outcomes.append([(assessments(each), attributes(each)) for each in got])
    assert outcomes == [outcomes[0]] * len(sent)
    assert outcomes[0][0][1]["eval.echo"] == "How long do returns take? Returns take 30 days."
    assert outcomes[0][1][1]["eval.per_retriever"] == 1
