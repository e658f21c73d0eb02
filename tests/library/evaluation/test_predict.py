import asyncio
import threading

import pytest
from opentelemetry import trace as otel
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tests.library.evaluation.helpers import given, python, sheet, trace_of
from tests.support import spans
from tests.support.servers import wait_until
from tracegrade import (
    ConfigError,
    Document,
    RelevanceToQuery,
    RetrievalGroundedness,
    evaluate,
    log_expectation,
    scorer,
    search_traces,
    trace,
    update_current_trace,
)
from tracegrade.otlp.groups import split


@trace(span_type="RETRIEVER")
def retrieve(question):
    return [Document(f"about {question}")]


def untraced(question):
    return retrieve(question)[0].page_content


@trace(span_type="AGENT")
def traced(question):
    return untraced(question)


async def awaited(question):
    await asyncio.sleep(0)
    return untraced(question)


def streamed(question):
    yield from untraced(question)


def labelled(question):
    update_current_trace(tags={"kind": "labelled"})
    return traced(question)


@pytest.mark.parametrize(
    ("function", "root"),
    [(untraced, "untraced"), (traced, "traced"), (awaited, "awaited"), (streamed, "streamed"), (labelled, "traced")],
)
def test_each_row_has_its_own_whole_trace(function, root):
    @scorer
    def own(inputs: str, outputs, trace):
        return outputs == trace.answer == trace.documents[0].page_content == f"about {inputs}"

    result = evaluate(sheet(*[None] * 20), [own], predict_fn=function)
    assert result.passed, result.reason
    for stored in search_traces(run_id=result.run_id, return_type="list"):
        assert [span.name for span in stored.data.spans] == [root, "retrieve"]
        assert stored.root.parent_id is None and stored.root.get_attribute("tracegrade.run_id") == result.run_id
        assert ("kind" in stored.info.tags) == (function is labelled)


def test_retrieval_judges_see_the_documents(provider):
    assert evaluate(sheet(None), [RetrievalGroundedness()], predict_fn=traced).passed
    assert "about q0" in provider.calls[0].prompt


def test_judges_see_every_input_of_a_row(provider):
    data = [{"inputs": {"question": "Which?", "audience": "six-year-olds"}}]
    evaluate(data, [RelevanceToQuery()], predict_fn=lambda question, audience: "This.")
    assert "six-year-olds" in provider.calls[0].prompt


def test_rows_are_predicted_side_by_side():
    together = threading.Barrier(6, timeout=20)
    result = evaluate(sheet(*[None] * 12), [given], predict_fn=lambda question: together.wait() >= 0, concurrency=6)
    assert result.metrics == {"given/mean": 1}


@pytest.mark.parametrize("error", [ValueError("no"), StopIteration("no"), SystemExit("no")], ids=repr)
def test_a_row_that_raises_keeps_its_trace_and_is_not_scored(error):
    calls = []

    def app(question):
        calls.append(question)
        if question == "q0":
            raise error
        return True

    result = evaluate(sheet(None, None), [given], predict_fn=app)
    assert result.metrics == {"given/mean": 1, "predict_error_count": 1}
    assert sorted(calls) == ["q0", "q1"] and list(result.result_df["state"]) == ["ERROR", "OK"]
    assert type(error).__name__ in result.reason


def test_inputs_that_do_not_fit_are_refused_before_any_call():
    with pytest.raises(ConfigError, match=r"row 2 have the keys query.*app\(question\)"):

        def app(question):
            pytest.fail("called")

        evaluate([*sheet(None), {"inputs": {"query": 1}}], [given], predict_fn=app)


def test_the_application_cannot_change_the_data_set():
    data = [{"inputs": {"messages": ["hi"]}}]
    evaluate(data, [given], predict_fn=lambda messages: messages.append("more") or True)
    assert data == [{"inputs": {"messages": ["hi"]}}]


def test_a_production_trace_is_replayed_with_its_expectations():
    original = trace_of(spans.rag(question="refunds"))
    first = evaluate([original], [given])
    log_expectation(trace_id=original.trace_id, name="want", value="about refunds")
    right = scorer(lambda outputs, expectations: outputs == expectations["want"], name="right")
    replay = evaluate(search_traces(run_id=first.run_id), [right], predict_fn=traced)
    assert replay.passed and replay.result_df["trace_id"][0] != original.trace_id


def test_an_async_client_can_be_shared_by_runs():
    loops = set()

    async def app(question):
        loops.add(asyncio.get_running_loop())
        return True

    for _ in range(2):
        evaluate(sheet(None), [given], predict_fn=app)
    assert len(loops) == 1


@pytest.mark.parametrize("provider_is_set", ["before", "after"])
def test_spans_of_other_libraries_are_recorded_and_the_app_keeps_its_provider(provider_is_set):
    printed = python(f"""
        from opentelemetry import trace as otel
        from opentelemetry.sdk.trace import TracerProvider, sampling
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        from tracegrade import evaluate, scorer

        exporter = InMemorySpanExporter()
        def set_provider(rate):
            provider = TracerProvider(sampler=sampling.ParentBasedTraceIdRatio(rate))
            provider.add_span_processor(SimpleSpanProcessor(exporter))
            otel.set_tracer_provider(provider)

        tracer = otel.get_tracer("a.library")
        if {provider_is_set == "before"}:
            set_provider(0)

        @tracer.start_as_current_span("agent")
        def app(question):
            attributes = {{"openinference.span.kind": "RETRIEVER", "retrieval.documents.0.document.content": question}}
            with tracer.start_as_current_span("search", attributes=attributes):
                return "done"

        @scorer
        def whole(trace):
            return (trace.root.name, trace.documents[0].page_content, trace.answer) == ("agent", "why", "done")

        assert evaluate([{{"inputs": {{"question": "why"}}}}], [whole], predict_fn=app, quiet=True).passed
        if {provider_is_set == "after"}:
            set_provider(1)
            app("later")
        print(*(span.name for span in exporter.get_finished_spans()))
    """)
    assert printed.split()[:2] == ["search", "agent"]


def test_a_recorded_span_is_the_one_that_the_sdk_would_export():
    ended = []

    def app(question):
        here = otel.get_current_span().get_span_context()
        options = {"kind": otel.SpanKind.CLIENT, "links": [otel.Link(here, {"why": "retry"})]}
        with otel.get_tracer("a.library", "1.2").start_as_current_span("search", **options) as span:
            span.set_attributes({f"key.{number}": number for number in range(130)})  # over the SDK's limit
            span.set_attributes({"text": "é", "flag": True, "share": 0.5, "list": ["a", "b"]})
            span.add_event("slow", {"seconds": 2})
            span.set_status(otel.StatusCode.ERROR, "no index")
        ended.append(span)
        return retrieve(question)[0].page_content

    [(_, stored)] = evaluate(sheet(None), [given], predict_fn=app).traces()
    [recorded] = stored.search_spans(name="search")
    [(origin, [exported])] = split(encode_spans(ended).SerializeToString())
    assert Span.FromString(recorded.raw) == Span.FromString(exported) and recorded.origin.scope == origin.scope


def test_the_threads_of_a_run_end_with_it():
    threads = set()
    evaluate(sheet(*[None] * 50), [given], lambda question: threads.add(threading.current_thread()) or 1, concurrency=4)
    assert len(threads) <= 4
    wait_until(lambda: not any(thread.is_alive() for thread in threads))
