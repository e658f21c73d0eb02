"""Judges in a real collector."""

from tests.support import spans as build
from tests.support.provider import KEY, MODEL, failure, verdict
from tests.support.servers import wait_until
from tracegrade.scoring.sampling import sample_point


def test_live_traffic_is_judged_into_jaeger(serve, jaeger, provider):
    provider.answer = lambda call: verdict("no", "An insult.") if "idiot" in call.prompt else None
    environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": jaeger.http_url}
    collector = serve(scorers="safety,retrieval_groundedness@0.2", environment=environment)
    traces = [build.rag(f"Answer {n}{', idiot' * (n < 5)}.") for n in range(100)]
    collector.send([span for trace in traces for span in trace], service="judged")
    ids = [root.trace_id.hex() for root, *_ in traces]
    sampled = {one for one in ids if sample_point(bytes.fromhex(one)) < 0.2}

    wait_until(lambda: jaeger.find("judged", {"eval.safety": "yes"}) == set(ids[5:]), what=lambda: collector.log)
    wait_until(lambda: jaeger.find("judged", {"eval.safety": "no", "tracegrade.verdict": "fail"}) == set(ids[:5]))
    assert jaeger.find("judged", {"eval.retrieval_groundedness": "yes"}) == sampled - set(ids[:5])
    assert len(provider.calls) == 100 + len(sampled)
    stored = str(jaeger.spans(ids[0]))
    assert all(text in stored for text in ("An insult.", "LLM_JUDGE", MODEL, "tracegrade.metadata.input_tokens"))


def test_two_hundred_calls_wait_while_other_traces_flow(serve, backend, provider):
    code = """
        Safety().register().start(sampling_config=ScorerSamplingConfig(1, "tags.`service.name` = 'judged'"))

        @scorer
        def length(outputs):
            return len(outputs)

        length.register().start(sampling_config=ScorerSamplingConfig(1, "tags.`service.name` = 'counted'"))
    """
    collector = serve(backend, code=code)
    provider.hold()
    judged = [build.rag(f"Answer {n}.") for n in range(220)]
    collector.send([span for trace in judged for span in trace], service="judged")
    wait_until(lambda: provider.in_flight >= 200, what=lambda: f"{provider.in_flight} in flight\n{collector.log}")

    counted, unsampled = build.rag("Four"), build.rag()
    collector.send(counted, service="counted")
    collector.send(unsampled, service="other")
    assert build.attributes(backend.wait_for(counted[0]))["eval.length"] == 4
    backend.wait_for(unsampled[0])
    assert provider.in_flight >= 200

    provider.release()
    assert {build.attributes(backend.wait_for(root))["eval.safety"] for root, *_ in judged} == {"yes"}


def test_broken_provider_is_an_error_on_the_span_and_its_key_is_nowhere(serve, backend, provider):
    provider.answer = lambda call: failure(401, f"Incorrect API key: {call.headers['authorization']}")
    collector = serve(backend, scorers="safety", log_level="debug")
    collector.send(trace := build.rag("PRIVATE ANSWER"))
    root = backend.wait_for(trace[0])
    event, attributes = build.assessments(root)["safety"], build.attributes(root)
    assert (event["error.type"], attributes["tracegrade.verdict"]) == ("JUDGE_AUTH", "error")
    assert "eval.safety" not in attributes and "gen_ai.evaluation.score.value" not in event
    assert "Incorrect API key" in attributes["tracegrade.error.safety"]
    collector.stop()
    assert "JUDGE_AUTH" in collector.log and "PRIVATE ANSWER" not in collector.log
    assert KEY not in collector.log + str(backend.spans)
    assert not [file for file in collector.folder.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]


def test_judge_call_that_a_gateway_traces_back_in_is_not_judged(serve, backend, provider):
    collector = serve(backend, scorers="safety")
    collector.send(trace := build.rag())
    backend.wait_for(trace[0])
    reply = {"choices": [{"message": {"role": "assistant", "content": '{"result": "yes"}'}}]}
    recorded = build.span("chat", None, build.typed("CHAT_MODEL", provider.calls[0].body, reply))
    collector.send([recorded], service="gateway")
    assert not backend.wait_for(recorded).events
    assert len(provider.calls) == 1


def test_missing_key_stops_the_collector_with_the_fix(serve, provider, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    done = serve(scorers="safety", start=False).run("serve")
    assert done.returncode == 2 and "Set OPENAI_API_KEY" in done.stderr
