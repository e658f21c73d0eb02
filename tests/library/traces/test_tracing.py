"""`@trace` and `start_span`. What concerns the choice of provider runs in a process of its own."""

import asyncio
import contextvars
import dataclasses
import os
import subprocess
import sys

import pydantic
import pytest
from opentelemetry import trace as otel
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tracegrade.otlp.groups import split
from tracegrade.traces import Document, traces_from_groups
from tracegrade.tracing import get_current_active_span, start_span, trace, update_current_trace


@pytest.fixture
def recorded(monkeypatch):
    """Gives the traces so far, from a provider that stands in the global slot for one test."""
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(otel, "_TRACER_PROVIDER", provider)
    return lambda: traces_from_groups(split(encode_spans(exporter.get_finished_spans()).SerializeToString()))


def tree(one):
    names = {span.span_id: span.name for span in one.data.spans}
    return [(span.name, names.get(span.parent_id)) for span in one.data.spans]


def test_a_traced_app_gives_a_readable_trace(recorded):
    @trace(span_type="RETRIEVER")
    def search(query, k=2):
        update_current_trace(tags={"team": "tea"}, session_id=7, user="ann", expectations={"facts": ["nine"]})
        return [Document("Open at nine.", {"doc_uri": "hours.md"})]

    class App:
        @trace
        def answer(self, question):
            search(question)
            with start_span("polish", "PARSER", {"style": "short", "zip": "1234", "limits": {"words": 5}}) as span:
                assert get_current_active_span() is span
                span.set_outputs("At nine.")
            return "At nine."

    assert App().answer("When?") == "At nine."
    assert get_current_active_span() is None
    [one] = recorded()
    root, retriever, polish = one.data.spans
    assert (one.inputs, one.answer, root.status.status_code) == ({"question": "When?"}, "At nine.", "OK")
    assert retriever.inputs == {"query": "When?", "k": 2}
    assert retriever.outputs == [{"page_content": "Open at nine.", "metadata": {"doc_uri": "hours.md"}, "id": None}]
    assert [polish.get_attribute(key) for key in ("style", "zip", "limits")] == ["short", "1234", {"words": 5}]
    assert (one.session_id, one.user_id, root.attributes["mlflow.traceTag.team"]) == ("7", "ann", "tea")
    assert [(item.name, item.value) for item in one.search_assessments(type="expectation")] == [("facts", ["nine"])]


def test_an_exception_fails_the_span_and_propagates(recorded):
    @trace
    async def broken():
        get_current_active_span().set_status("OK")
        raise KeyError("tea")

    with pytest.raises(KeyError):
        asyncio.run(broken())
    [one] = recorded()
    [event] = one.root.events
    assert (one.info.state, event.name, event.attributes["exception.type"]) == ("ERROR", "exception", "KeyError")


def test_a_generator_is_current_only_while_it_runs(recorded):
    @trace
    def stream(question):
        with start_span("inner"):
            sent = yield "At "
            with start_span("resumed"):
                pass
            yield sent
        return "done"

    with start_span("request"):
        chunks = stream("When?")
        assert next(chunks) == "At "
        with start_span("consumer"):
            pass
        # Web servers resume a generator in a copy of the context.
        assert contextvars.copy_context().run(chunks.send, "nine.") == "nine."
        with pytest.raises(StopIteration, match="done"):
            contextvars.copy_context().run(next, chunks)
    [one] = recorded()
    assert dict(tree(one)) == {
        "request": None,
        "stream": "request",
        "inner": "stream",
        "consumer": "request",
        "resumed": "inner",
    }
    assert one.answer == "At nine."


def test_async_generators_keep_their_traces_apart_and_may_be_left_early(recorded):
    @trace(output_reducer=sum)
    async def count(start):
        for number in range(start, start + 3):
            with start_span("step"):
                await asyncio.sleep(0)
            yield number

    async def first_two(start):
        numbers = count(start)
        found = [await anext(numbers), await anext(numbers)]
        await numbers.aclose()
        return found

    async def main():
        return await asyncio.gather(first_two(1), first_two(10))

    assert asyncio.run(main()) == [[1, 2], [10, 11]]
    assert [(one.outputs, one.info.state, len(one.data.spans)) for one in recorded()] == [(3, "OK", 3), (21, "OK", 3)]


def test_no_value_can_break_the_app(recorded):
    class Model(pydantic.BaseModel):
        city: str

    @dataclasses.dataclass
    class Point:
        x: float

    class Hostile:
        def __repr__(self):
            raise RuntimeError

    loop, lines = [], iter(["unread"])
    loop.append(loop)
    values = [Model(city="東京"), Point(float("nan")), Hostile(), loop, {(1, 2): "\ud800"}, lines]
    assert trace(lambda *values: values)(*values) == tuple(values)
    assert next(lines) == "unread"
    assert recorded()[0].outputs[:5] == [{"city": "東京"}, {"x": None}, "<Hostile object>", ["..."], {"(1, 2)": "?"}]


APP = """
import tracegrade
from opentelemetry import trace
print(tracegrade.trace(lambda question: "At nine.")("When?"), type(trace.get_tracer_provider()).__name__)
"""


def run_app(**environment):
    done = subprocess.run([sys.executable, "-c", APP], env=os.environ | environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("At nine. ProxyTracerProvider\n", "")


@pytest.mark.parametrize("backend", ["http", "grpc"], indirect=True)
def test_an_app_without_a_provider_exports_at_exit_and_leaves_the_global_slot_free(backend):
    run_app(**backend.environment)
    assert [span.name for attempt in backend.attempts for span in attempt.spans] == ["<lambda>"]


def test_an_app_with_no_provider_and_no_endpoint_just_runs():
    run_app()
