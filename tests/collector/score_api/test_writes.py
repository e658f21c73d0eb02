"""Writes to a scripted API that follows Langfuse's definition."""

import json

import pytest

from tests.support import feedback
from tests.support.score_api import ScriptedApi
from tests.support.servers import wait_until
from tests.support.spans import rag

KEY = "sk-lf-3f9a71c2"
CHECKS = """
@scorer
def kinds(outputs):
    values = {"flag": False, "verdict": "yes", "ratio": 0.25, "topic": "returns", "tags": ["a", outputs]}
    return [Feedback(name=name, value=value, rationale=f"It said {outputs}") for name, value in values.items()]

@scorer(on_spans="span.type = 'RETRIEVER'")
def chunks(span):
    return [Feedback(name="chunk", value=n, span_id=span.span_id, metadata={"chunk_index": n}) for n in (0, 1)]

@scorer
def broken(outputs):
    raise ValueError("no")
"""
WORDS = "@scorer\ndef words(outputs):\n    return Feedback(value=len(outputs.split()), rationale=outputs)"


@pytest.fixture
def api():
    server = ScriptedApi()
    yield server
    server.stop()


def test_the_otlp_endpoint_gives_the_address_and_the_key(serve, api):
    variables = {"ENDPOINT": f"{api.url}/api/public/otel", "HEADERS": f"Authorization=Basic%20{KEY}"}
    environment = {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in variables.items()}
    collector = serve(code=CHECKS, score_api="Langfuse", environment=environment, settle_seconds=1)
    root, retriever, _ = trace = rag("Soon.")
    feedback.post(collector, root, "flag", True)
    assert collector.post(feedback.log_record(root), "/v1/logs").status == 200
    collector.send(trace, **{"deployment.environment.name": "production"})
    wait_until(lambda: len(api.scores(root)) == 9, what=lambda: api.stored)

    found = [(each["name"], each["dataType"], each["value"], each.get("observationId")) for each in api.scores(root)]
    assert sorted(found) == [
        ("chunk", "NUMERIC", 0, retriever.span_id.hex()),
        ("chunk", "NUMERIC", 1, retriever.span_id.hex()),
        ("flag", "BOOLEAN", 0, None),
        ("flag", "BOOLEAN", 1, None),
        ("ratio", "NUMERIC", 0.25, None),
        ("tags", "CATEGORICAL", '["a", "Soon."]', None),
        ("thumbs", "BOOLEAN", 0, None),
        ("topic", "CATEGORICAL", "returns", None),
        ("verdict", "BOOLEAN", 1, None),
    ]
    [ratio] = [each for each in api.scores(root) if each["name"] == "ratio"]
    assert ratio["comment"] == "It said Soon." and ratio["metadata"]["tracegrade.selected_by"] == "sample"
    assert {each["environment"] for each in api.scores(root)} == {"production"}
    assert {call.headers["authorization"] for call in api.calls} == {f"Basic {KEY}"}


@pytest.mark.parametrize("privacy", [{"strip_content": True}, {"redact": "email"}])
def test_the_api_gets_no_more_than_the_spans_show(serve, backend, api, privacy):
    collector = serve(backend, code=CHECKS, **api.settings | privacy)
    collector.send(trace := rag("Ask ada@example.com."))
    feedback.post(collector, trace[0], rationale="I am ada@example.com.")
    collector.wait_until_settled()
    assert {"thumbs", "ratio", "topic"} <= {each["name"] for each in api.scores(trace[0])}
    assert "ada@" not in str(api.calls) and "selected_by" in str(api.calls)
    assert ("It said" in str(api.calls)) == ("redact" in privacy)


def test_keys_go_only_where_they_belong(serve, backend, api):
    elsewhere = ScriptedApi()
    answers = [(307, "", ("Location", f"{elsewhere.url}/api/public/scores")), (401, f"Bad key {KEY}")]
    api.script = lambda call: answers.pop(0) if answers else None
    environment = {"OTEL_EXPORTER_OTLP_HEADERS": "x-otlp-key=only-for-spans"}
    headers = f"Authorization=Bearer {KEY}"
    collector = serve(backend, code=WORDS, environment=environment, score_api_headers=headers, **api.settings)
    collector.send(trace := rag())
    collector.wait_until_settled()
    elsewhere.stop()

    assert len(api.scores(trace[0])) == 1 and elsewhere.calls == []
    assert {call.headers["authorization"] for call in api.calls} == {f"Bearer {KEY}"}
    assert "only-for-spans" not in str(api.calls) and KEY not in str(backend.attempts)
    assert "HTTP 401" in collector.log and "TRACEGRADE_SCORE_API_HEADERS" in collector.log
    assert not any(KEY.encode() in file.read_bytes() for file in collector.folder.rglob("*") if file.is_file())


def test_an_outage_costs_no_span_and_its_backlog_has_a_cap(serve, backend, api):
    api.script = lambda call: (503, "")
    collector = serve(backend, code=WORDS, journal_mb=1, **api.settings)
    traces = [rag("word " * 1000) for _ in range(30)]
    for start in range(0, 30, 10):
        collector.send(spans := [one for trace in traces[start : start + 10] for one in trace])
        backend.wait_for_all(spans)
    wait_until(lambda: collector.metric("journal_bytes") < 0.1 * 2**20 and api.calls)
    lost = collector.metric("score_writes_total", outcome="no_room")
    assert 0 < lost < 20 and collector.metric("oldest_span_age_seconds") == 0

    collector.kill()
    collector.start(score_api=None, score_api_url=None).wait_for_log("until TRACEGRADE_SCORE_API is set")
    collector.kill()
    api.script = lambda call: None
    collector.start(**api.settings).wait_until_settled()
    assert len(api.stored) == 30 - lost


def test_a_server_that_takes_no_lists_gets_each_score_and_a_bad_one_costs_only_itself(serve, backend, api):
    api.script = lambda call: (400, "{}") if isinstance(call.body, list) or call.body["value"] == 1 else None
    collector = serve(backend, code=WORDS, **api.settings)
    collector.send([one for answer in ("One", "Two words", "And three words") for one in rag(answer)])
    collector.wait_until_settled()
    assert sorted(each["value"] for each in api.stored.values()) == [2, 3]
    assert collector.metric("score_writes_total", outcome="refused") == 1

    api.script = lambda call: (207, json.dumps({"accepted": 0, "rejected": 1, "errors": []}))
    collector.send(rag())
    collector.wait_until_settled()
    assert collector.metric("score_writes_total", outcome="refused") == 2


def test_without_the_setting_none_of_it_is_imported(serve, backend):
    collector = serve(backend, code=WORDS, environment={"PYTHONPROFILEIMPORTTIME": "1"})
    collector.send(trace := rag())
    backend.wait_for_all(trace)
    assert "tracegrade_collector.pipeline.loop" in collector.log and "collector.score_api" not in collector.log


@pytest.mark.parametrize(
    ("endpoint", "settings", "named"),
    [
        (None, {"score_api": "phoenix"}, "OTEL_EXPORTER_OTLP_ENDPOINT"),
        ("http://127.0.0.1:14317", {"score_api": "phoenix"}, "Set TRACEGRADE_SCORE_API_URL"),
        ("http://127.0.0.1:15000", {"score_api": "mlflow"}, "x-mlflow-experiment-id"),
        ("http://127.0.0.1:15000", {"score_api": "phoenix", "score_api_url": f"u:{KEY}@host"}, "is not a URL"),
        ("http://127.0.0.1:15000", {"score_api": "phoenix", "score_api_headers": KEY}, "is not a header"),
        ("http://127.0.0.1:15000", {"score_api_headers": f"a={KEY}"}, "need TRACEGRADE_SCORE_API"),
    ],
)
def test_a_set_up_that_cannot_work_is_refused(serve, endpoint, settings, named):
    done = serve(start=False, environment={"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint or ""}, **settings).run("serve")
    assert done.returncode == 2 and named in " ".join(done.stderr.split()), done.stderr
    assert KEY not in done.stderr and "Unclosed" not in done.stderr
