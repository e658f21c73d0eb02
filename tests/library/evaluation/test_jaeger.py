"""The way between the collector, a backend and evaluate()."""

import contextlib
import http.client
import http.server
import json
import runpy
import threading
import time
import urllib.request
import uuid
from urllib.parse import parse_qsl, urlencode

import pytest

from tests.library.evaluation.helpers import given, sheet, trace_of
from tests.support import spans
from tests.support.provider import verdict
from tests.support.servers import free_port, get, wait_until
from tracegrade import ConfigError, TracegradeError, evaluate, get_trace, log_expectation, search_traces

CHECKS = """
@scorer
def short(outputs: str):
    if outputs == "raise":
        raise RuntimeError("broke")
    return Feedback(value=len(outputs) < 10, rationale=f"{len(outputs)} characters", metadata={"unit": "chars"})

@scorer
def broken(trace):
    raise RuntimeError("always")

judges = [RetrievalRelevance(), Safety(), Correctness()]
"""
SHORT = "from tracegrade import *\nshort = scorer(lambda outputs: len(outputs) < 10, name='short')\n"


@pytest.mark.filterwarnings("ignore:.*skipped every row")
def test_one_trace_and_scorer_give_the_same_assessment_live_and_offline(
    serve, backend, provider, cli, monkeypatch, tmp_path
):
    provider.answer = lambda call: verdict(["no", "yes"]) if "bananas" in call.prompt else None
    root = spans.span("answer", None, spans.typed("CHAIN", {"question": "Returns?"}, "Returns take 30 days."))
    documents = [{"page_content": "bananas"}, {"page_content": "30 days"}]
    built = [root, spans.span("retrieve", root, spans.typed("RETRIEVER", {"query": "Returns?"}, documents))]
    serve(backend, code=CHECKS, judge_cache_days=0).send(built)
    backend.wait_for_all(built)

    checks = runpy.run_path(str(tmp_path / "checks.py"))
    result = evaluate([trace_of(built)], [checks["short"], checks["broken"], *checks["judges"]])
    for name, value in backend.environment.items():
        monkeypatch.setenv(name, value)
    assert cli("runs", "export", result.run_id).exit_code == 0

    def written(span):
        live_only = ("tracegrade.sample_rate", "tracegrade.selected_by", "tracegrade.scorer_version")
        events = [{k: v for k, v in spans.attributes(event).items() if k not in live_only} for event in span.events]
        return spans.attributes(span), sorted(json.dumps(event, sort_keys=True) for event in events)

    for span in built:
        live, offline = (written(copy) for copy in backend.trace(root.trace_id) if copy.span_id == span.span_id)
        assert live == offline and len(live[1]) == 3
        assert live[0]["eval.retrieval_relevance"] == "yes"


@pytest.fixture
def service(jaeger, monkeypatch):
    monkeypatch.setenv("TRACEGRADE_JAEGER_URL", jaeger.query_url)
    return f"shop-{uuid.uuid4().hex[:8]}"


def store(jaeger, service, traces):
    body = spans.request([span for trace in traces for span in trace], service).SerializeToString()
    headers = {"Content-Type": "application/x-protobuf"}
    urllib.request.urlopen(urllib.request.Request(f"{jaeger.http_url}/v1/traces", body, headers), timeout=10).close()
    wait_until(lambda: all(jaeger.spans(trace[0].trace_id.hex()) for trace in traces))


def aged(seconds, answer="fine"):
    start = time.time_ns() - int(seconds * 1e9)
    return spans.rag(answer, start_time_unix_nano=start, end_time_unix_nano=start + 10**6)


def test_a_new_scorer_is_tried_on_past_traffic_and_written_back(jaeger, service, cli, monkeypatch, tmp_path):
    good, bad, old = aged(60), aged(1.5 * 86_400, "far too long"), aged(9 * 86_400)
    store(jaeger, service, [good, bad, old])
    (tmp_path / "checks.py").write_text(SHORT)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", jaeger.http_url)
    command = "evaluate", "--service", service, "--since", "7d", "--scorers", "checks.py", "--write-back"
    assert "Wrote back 2 evaluation spans" in cli(*command).output
    bad_id = bad[0].trace_id.hex()
    wait_until(lambda: jaeger.find(service, {"eval.short": "false"}) == {bad_id})
    assert sorted(span["name"] for span in jaeger.spans(bad_id)) == ["answer", "evaluation", "generate", "retrieve"]
    assert "Wrote back 0 evaluation spans" in cli(*command, "--only-missing").output

    # The two tags are on different spans.
    tags = {"eval.short": False, "mlflow.spanType": '"RETRIEVER"'}
    failures = search_traces(service=service, since="7d", tags=tags)
    assert list(failures["trace_id"]) == [bad_id]
    assert [(each["assessment_name"], each["feedback"]) for each in failures["assessments"][0]] == [
        ("short", {"value": False})
    ]
    assert search_traces(service=service, since="7d", tags=tags | {"other": 1}, return_type="list") == []
    assert list(evaluate(failures, [given]).result_df["given/value"]) == ["far too long"]

    (tmp_path / "download.json").write_text(get(f"{jaeger.query_url}/api/traces/{bad_id}"))
    assert list(evaluate(tmp_path / "download.json", [given]).result_df["given/value"]) == ["far too long"]


def test_a_search_gives_every_trace_once_and_the_newest_first(jaeger, service, monkeypatch):
    monkeypatch.setattr("tracegrade.evaluation.jaeger.PAGE", 7)
    traces = [aged(5 + number**2) for number in range(40)]
    store(jaeger, service, traces)
    ids = [trace[0].trace_id.hex() for trace in traces]
    assert list(search_traces(service=service)["trace_id"]) == ids
    assert list(search_traces(service=service, max_results=9)["trace_id"]) == ids[:9]


@pytest.fixture
def current_jaeger(jaeger):
    """The real server, behind a proxy that has only the endpoints and parameter names of Jaeger 2.21."""
    names = {"serviceName": "service_name", "startTimeMin": "start_time_min", "startTimeMax": "start_time_max"}
    names = {f"query.{new}": f"query.{old}" for new, old in (names | {"searchDepth": "num_traces"}).items()}

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path, _, query = self.path.partition("?")
            if not path.startswith("/api/v3/"):
                self.send_error(404)
                return
            query = urlencode({names[key]: value for key, value in parse_qsl(query) if key in names})
            with contextlib.closing(http.client.HTTPConnection(jaeger.query_url.removeprefix("http://"))) as real:
                real.request("GET", f"{path}?{query}")
                reply = real.getresponse()
                self.send_response(reply.status)
                self.end_headers()
                self.wfile.write(reply.read())

    with http.server.HTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_tags_find_the_right_traces_where_the_server_ignores_them(jaeger, service, current_jaeger, monkeypatch):
    monkeypatch.setattr("tracegrade.evaluation.jaeger.PAGE", 7)
    monkeypatch.setenv("TRACEGRADE_JAEGER_URL", current_jaeger)
    traces = [aged(5 + number) for number in range(30)]
    for number, (root, retriever, _) in enumerate(traces):
        tags = {"eval.safe": number % 2 == 0, "grade": number % 5, "share": number % 3 / 2, "tier": "a&b=c"}
        root.attributes.extend(spans.span("tags", None, tags).attributes)
        retriever.status.code = 2 if number == 11 else 0
    store(jaeger, service, traces)
    store(jaeger, f"{service}-other", [aged(6)])
    ids = [trace[0].trace_id.hex() for trace in traces]

    def found(**tags):
        return [trace.trace_id for trace in search_traces(service=service, tags=tags, return_type="list")]

    assert found() == found(tier="a&b=c") == found(**{"service.name": service}) == ids
    assert found(**{"eval.safe": False}) == ids[1::2]
    assert found(**{"eval.safe": "true", "grade": 0}) == ids[::10]
    assert found(share=0.5) == ids[1::3] and found(share=1) == ids[2::3]
    assert found(error=True) == [ids[11]]
    assert found(tier="a") == []
    assert len(get_trace(ids[3]).data.spans) == 3


def test_a_trace_in_jaeger_takes_labels(jaeger, service):
    store(jaeger, service, [built := aged(5)])
    log_expectation(trace_id=built[0].trace_id.hex(), name="want", value="x")
    [trace] = search_traces(service=service, return_type="list")
    assert trace.info.assessments[0].value == get_trace(trace.trace_id).info.assessments[0].value == "x"
    assert get_trace("1" * 32) is None


@pytest.mark.parametrize("predict", [[], ["--predict", "exported_app.py:answer"]], ids=["answers", "predicted"])
def test_an_exported_run_reads_in_jaeger_like_live_traffic(jaeger, service, serve, monkeypatch, tmp_path, predict):
    (tmp_path / "data.json").write_text(json.dumps(sheet("ok", "far too long")))
    (tmp_path / "short.py").write_text(SHORT)
    (tmp_path / "exported_app.py").write_text("def answer(question):\n    return question * (1 + 9 * int(question[1]))")
    environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": jaeger.http_url, "OTEL_SERVICE_NAME": service}
    shell = serve(start=False, environment=environment)
    done = shell.run("evaluate", "data.json", "--scorers", "short.py", "--export", "--json", *predict)
    run_id = json.loads(done.stdout)["run_id"]
    good, bad = search_traces(run_id=run_id)["trace_id"]
    wait_until(lambda: jaeger.find(service, {"tracegrade.run_id": run_id}) == {good, bad})
    assert jaeger.find(service, {"eval.short": "false", "tracegrade.verdict": "fail"}) == {bad}
    assert len(jaeger.spans(bad)) == 1


def test_search_mistakes_name_their_cause(jaeger, service):
    with pytest.raises(ConfigError, match="no service named"):
        search_traces(service=service)
    with pytest.raises(ConfigError, match="Cannot read the time"):
        search_traces(service=service, since="01/02/2024")
    with pytest.raises(TracegradeError, match=r"404.*16686"):
        search_traces(service=service, jaeger_url=jaeger.http_url)
    with pytest.raises(TracegradeError, match="Cannot reach") as raised:
        search_traces(service=service, jaeger_url=f"http://me:hunter2@127.0.0.1:{free_port()}")
    assert "hunter2" not in str(raised.value)
