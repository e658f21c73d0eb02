"""Real SDKs, through the collector, into real Jaeger."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.collector.scorer_files import GATED, STORY
from tests.support.servers import get, installed, wait_until
from tests.support.spans import rag, span

APPS = Path(__file__).with_name("apps")
GROUNDED = """
@scorer
def grounded(outputs: str, trace):
    return "yes" if any(outputs in document.page_content for document in trace.documents) else "no"

@scorer
def spans(trace):
    return len(trace.data.spans)
"""


def to(url, protocol="http/protobuf"):
    return {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}


def trace_id_from(command, **environment):
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=True
    ).stdout.strip()


def event_names(span):
    events = [{pair["key"]: pair["value"] for pair in event["attributes"]} for event in span.get("events", ())]
    return sorted(event["gen_ai.evaluation.name"]["stringValue"] for event in events)


@pytest.mark.parametrize(("inbound", "outbound"), [("grpc", "grpc"), ("http", "http/protobuf"), ("grpc", "http/json")])
def test_a_two_service_trace_is_found_in_jaeger_by_its_score(serve, jaeger, inbound, outbound):
    url = jaeger.grpc_url if outbound == "grpc" else jaeger.http_url
    collector = serve(code=GROUNDED, settle_seconds=2, environment=to(url, outbound))
    service = f"chat-{inbound}-{outbound}"
    endpoint = f"http://{collector.grpc_address}" if inbound == "grpc" else collector.url
    good, bad = (
        trace_id_from(
            [sys.executable, APPS / "two_services.py", inbound, service, answer], OTEL_EXPORTER_OTLP_ENDPOINT=endpoint
        )
        for answer in ("Within 30 days.", "Within a year.")
    )
    collector.wait_until_settled()

    spans = jaeger.spans(bad)
    assert sorted(one["name"] for one in spans) == ["POST /search", "call search", "chat", "generate", "retrieve"]
    assert [event_names(one) for one in spans if one.get("events")] == [["grounded", "spans"]]
    assert (
        jaeger.find(service, {"eval.grounded": "no"}) == jaeger.find(service, {"tracegrade.verdict": "fail"}) == {bad}
    )
    assert jaeger.find(service, {"tracegrade.verdict": "pass"}) == {good}
    assert jaeger.find(service, {"eval.spans": "5"}) == {good, bad}


def test_the_javascript_sdk_sends_json(serve, jaeger):
    modules = installed("node") / "node_modules"
    collector = serve(code=GROUNDED, settle_seconds=1, environment=to(jaeger.http_url))
    trace_id = trace_id_from(
        ["node", APPS / "chat.cjs"], NODE_PATH=str(modules), OTEL_EXPORTER_OTLP_ENDPOINT=collector.url
    )
    collector.wait_until_settled()
    assert len(jaeger.spans(trace_id)) == 2
    assert jaeger.find("node-chat", {"eval.grounded": "yes", "tries": "2"}) == {trace_id}


def test_a_late_result_is_searchable_and_draws_no_warning(serve, jaeger, tmp_path):
    collector = serve(code=GATED, hold_seconds=1, environment=to(jaeger.grpc_url, "grpc"))
    collector.send(trace := rag(), "late")
    trace_id = trace[0].trace_id.hex()
    wait_until(lambda: jaeger.spans(trace_id))
    (tmp_path / "go").touch()
    collector.wait_until_settled()
    assert jaeger.find("late", {"eval.judge": "no", "tracegrade.verdict": "fail"}) == {trace_id}
    assert '"warnings":[' not in get(f"{jaeger.query_url}/api/traces/{trace_id}")


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_span_too_large_for_jaeger_costs_only_itself(serve, jaeger, protocol):
    collector = serve(environment=to(jaeger.grpc_url if protocol == "grpc" else jaeger.http_url, protocol))
    root = span("root")
    collector.send([root, span("huge", root, {"blob": "x" * 21 * 2**20}), span("small", root)])
    collector.wait_until_settled()
    assert sorted(one["name"] for one in jaeger.spans(root.trace_id.hex())) == ["root", "small"]
    assert collector.metric("parked_total") == 1


def test_jaegers_ui_port_is_not_taken_for_a_backend(serve, jaeger):
    collector = serve(environment=to(jaeger.query_url))
    collector.send(rag())
    collector.wait_for_log("Cannot export traces")
    assert collector.metric("exported_total") == 0 and collector.metric("journal_bytes") > 0


def test_a_conversation_with_restarts_between_its_turns_is_scored_in_jaeger(serve, jaeger):
    collector = serve(code=STORY, session_idle_seconds=600, environment=to(jaeger.http_url))
    turns = [rag(answer, session="chat-1") for answer in ("one", "two", "three")]
    collector.send(turns[0], "conversation")
    collector.stop()
    collector.start().send(turns[1], "conversation")
    collector.kill()
    collector.start(session_idle_seconds=3).send(turns[2], "conversation")
    found = wait_until(lambda: jaeger.find("conversation", {"eval.story": "one two three"}))
    assert found == {turns[2][0].trace_id.hex()}
