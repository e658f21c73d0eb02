"""People's feedback, through a real collector."""

import itertools
import json
import os

from tests.support.feedback import by_each_way, log_record, post, register_diagnosis, results_on
from tests.support.results import stored
from tests.support.servers import wait_until
from tests.support.spans import ENTRY, attributes, rag, request, span
from tracegrade_collector.receiver.feedback import feedback_in_json

NAME, LABEL, WHY = "gen_ai.evaluation.name", "gen_ai.evaluation.score.label", "gen_ai.evaluation.explanation"
PASSES = """
@scorer
def thumbs(outputs):
    return True
"""


def said(backend, root, count=1, source="HUMAN"):
    """Waits for this many assessments on the trace."""

    def found():
        return results_on(backend.trace(root.trace_id), source)

    wait_until(lambda: len(found()) >= count, what=found)
    return found()


def test_late_feedback_by_each_way_is_found_in_jaeger_under_its_root_after_a_restart(serve, jaeger):
    service, environment = f"shop-{os.urandom(4).hex()}", {"OTEL_EXPORTER_OTLP_ENDPOINT": jaeger.http_url}
    collector = serve(code=PASSES, scorers="checks.py@0.5", environment=environment, trace_timeout_seconds=1)
    traces = [rag() for _ in range(16)]
    collector.send([each for trace in traces for each in trace], service)
    collector.wait_until_settled()
    assert collector.stop() == 0
    collector.start(trace_timeout_seconds=300)
    by_each_way(collector, [root for root, *_ in traces])
    ids = {root.trace_id.hex() for root, *_ in traces}
    for way in "python", "http", "log":
        wait_until(lambda way=way: jaeger.find(service, {f"eval.{way}": "false"}) == ids, what=lambda: collector.log)
    for root, *_ in traces:
        late = [each for each in jaeger.spans(root.trace_id.hex()) if each["name"] == "evaluation"]
        assert [each["parentSpanId"] for each in late] == [root.span_id.hex()] * 3
    assert collector.metric("feedback_total", service=service, value="false") == 48
    assert collector.metric("results_total") == 0 == collector.metric("traces_seen_total")


def test_feedback_before_and_during_its_trace_is_on_the_span_and_leaves_the_scorers_result_alone(serve, backend):
    collector, (root, retriever, llm) = serve(backend, code=PASSES), rag()
    post(collector, root, "early", 4, rationale="Quick.")
    collector.send([retriever, llm])
    post(collector, root, "thumbs", False)
    post(collector, root, "useful", "partly", span_id=retriever.span_id.hex())
    for value in True, True, False:
        post(collector, root, "fickle", value)
    collector.send([root])
    collector.wait_until_settled()
    got = {each.name: each for each in backend.trace(root.trace_id)}
    assert len(backend.trace(root.trace_id)) == 3
    on_root = attributes(got["answer"])
    assert (on_root["eval.early"], on_root["eval.fickle"]) == (4, False)
    assert (on_root["eval.thumbs"], on_root["tracegrade.verdict"]) == (True, "pass")
    assert attributes(got["retrieve"])["eval.useful"] == "partly"
    events = [(event[NAME], event.get(LABEL), event.get(WHY)) for _, event in results_on([got["answer"]])]
    assert events == [
        ("early", None, "Quick."),
        ("thumbs", "false", None),
        *[("fickle", each, None) for each in ("true", "false")],
    ]
    assert [event[NAME] for _, event in results_on(got.values(), "CODE")] == ["thumbs"]


def test_a_repeat_counts_once_and_a_changed_mind_replaces_also_after_a_crash(serve, backend):
    collector, trace = serve(backend), rag()
    collector.send(trace)
    post(collector, root := trace[0])
    post(collector, root)
    collector.wait_until_settled()
    collector.kill()
    collector.start()
    post(collector, root)
    collector.post(log_record(root, span_id=root.span_id), "/v1/logs")
    post(collector, root, source_id="someone else")
    post(collector, root, value=True)
    collector.wait_until_settled()
    found = {(event["tracegrade.source_id"], event[LABEL]) for _, event in said(backend, root, 3)}
    assert found == {("default", "false"), ("someone else", "false"), ("default", "true")}
    assert len({each.span_id for each in backend.trace(root.trace_id)}) == 6
    assert collector.metric("feedback_outcomes_total", outcome="repeat") >= 2
    assert collector.metric("feedback_total", name="thumbs", value="true") == 1
    assert collector.metric("feedback_replaced_total", name="thumbs", value="false") == 1


def test_acknowledged_feedback_outlives_a_crash_while_it_waits_for_its_trace_or_the_backend(serve, backend):
    collector, early, late = serve(backend), rag(), rag()
    collector.send(late)
    collector.wait_until_settled()
    backend.stop()
    post(collector, early[0])
    post(collector, late[0])
    wait_until(lambda: collector.metric("feedback_outcomes_total", outcome="under_span") == 1)
    collector.kill()
    backend.start()
    collector.start().send(early)
    collector.wait_until_settled()
    for root in early[0], late[0]:
        [(holder, _)] = said(backend, root)
        assert holder.parent_span_id == root.span_id


def test_the_root_of_an_unsampled_trace_is_found_however_it_arrives(serve, backend):
    collector, expected = serve(backend), []
    for order, others in itertools.product([(0, 1), (1, 0)], [0, 40]):
        web, health_checks = span("GET /chat"), [span("GET /healthz") for _ in range(others)]
        parts = [[web, *health_checks], rag(trace_id=web.trace_id, parent_span_id=web.span_id)]
        for number in order:
            collector.send(parts[number], ["web", "shop"][number])
        expected.append(web)
    for fields in (
        {"parent_span_id": os.urandom(8), "flags": ENTRY},
        {"parent_span_id": bytes(8)},
        {"trace_state": "a=b"},
    ):
        collector.send(trace := rag(**fields))
        expected.append(trace[0])
    for root in expected:
        post(collector, root)
    for root in expected:
        [(holder, _)] = said(backend, root)
        assert holder.parent_span_id == root.span_id
        assert (
            root.start_time_unix_nano
            <= holder.start_time_unix_nano
            < holder.end_time_unix_nano
            <= root.end_time_unix_nano
        )
    assert collector.metric("feedback_total", service="web") == 4


def test_feedback_on_an_unknown_ordinary_or_dropped_trace_leaves_without_a_parent(serve, backend):
    collector = serve(backend, keep_rate=0, trace_timeout_seconds=1)
    dropped, ordinary, kept = rag(), span("GET /", status={"code": 2}), rag(status={"code": 2})
    collector.send([*dropped, ordinary, *kept])
    collector.wait_until_settled()
    for root in dropped[0], ordinary, span("never sent"), kept[0]:
        post(collector, root)
        [(holder, _)] = said(backend, root)
        assert (holder.name, attributes(holder)["eval.thumbs"]) == ("evaluation", False)
        assert holder.parent_span_id == (root.span_id if root is kept[0] else b"")
    assert collector.metric("feedback_outcomes_total", outcome="no_trace") == 3


def test_feedback_does_not_wait_for_a_slow_judge_or_for_spans_that_are_not_forwarded(serve, backend):
    slow = "import asyncio\n@scorer\nasync def slow(outputs):\n    await asyncio.sleep(3600)"
    collector, trace = serve(backend, code=slow, forward="scores"), rag()
    collector.send(trace)
    post(collector, trace[0])
    [(holder, _)] = said(backend, trace[0])
    assert holder.parent_span_id == trace[0].span_id and "tracegrade.verdict" not in attributes(holder)


def test_the_endpoint_has_its_own_token_and_names_what_is_wrong(serve, backend):
    site = "https://shop.example"
    collector = serve(backend, auth_token="senders", feedback_token="browsers", allowed_origins=site)
    good = {"trace_id": "tr-" + "AB" * 16, "name": "thumbs", "value": True}

    def send(body, token="browsers", path="/v1/feedback", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        return collector.post(body, path, "application/json", Authorization=f"Bearer {token}", **headers)

    assert [send(good, token).status for token in ("browsers", "senders", "guess", "")] == [200, 200, 401, 401]
    assert [send({}, path=path).status for path in ("/v1/traces", "/v1/logs", "/metrics")] == [401] * 3
    assert send(good, Origin=site).headers["Access-Control-Allow-Origin"] == site
    assert send(good, Origin="https://other.example").status == 403
    asked = {"Origin": site, "Access-Control-Request-Headers": "authorization"}
    assert (
        collector.call("OPTIONS", "/v1/feedback", headers=asked).headers["Access-Control-Allow-Headers"]
        == "authorization"
    )
    assert send(good | {"rationale": "x" * 70_000}).status == 413
    faults = {
        "trace_id": [None, 7, "abc", "0" * 32, "g" * 32],
        "span_id": ["", "ab", "0" * 16, 1],
        "name": ["", " ", "a\nb", "n" * 101, 3, []],
        "value": [None, "", "v" * 201, [1], {}, 10**30, 2**63 - 1, float("inf")],
        "rationale": [1, {}],
        "source_id": ["", 5],
        "traceId": ["ab"],
    }
    for field, values in faults.items():
        for value in values:
            reply = send(good | {field: value})
            assert reply.status == 400 and field in json.loads(reply.body)["message"], (field, value, reply)
    for body in b"", b"[]", b"{", b'{"value": NaN}', b'{"name": "\xff"}', b'{"value":' + b"[" * 50_000:
        assert send(body).status == 400, body[:20]


def test_feedback_is_redacted_stripped_and_bounded_like_spans(serve, backend):
    collector, trace = serve(backend, redact="email", export_log_events=True), rag()
    collector.send(trace)
    post(collector, root := trace[0], rationale="Write to ada@example.com. " + "x" * 9000)
    [(_, event)] = said(backend, root)
    assert "Write to" in event[WHY] and "ada@" not in event[WHY] and len(event[WHY]) <= 8000
    collector.stop()
    assert not any(
        b"ada@example" in file.read_bytes() for file in (collector.folder / "data").rglob("*") if file.is_file()
    )

    collector.start(strip_content=True)
    post(collector, root, "comment", "good", rationale="It told me my balance.")
    assert WHY not in said(backend, root, 2)[1][1]
    collector.post(log_record(root, "n" * 5000, "v" * 60), "/v1/logs")
    assert said(backend, root, 3)[2][1][NAME] == "n" * 100
    for record in log_record(root, ""), log_record(root, "judged", source="LLM_JUDGE"):
        collector.post(record, "/v1/logs")
    for number in range(60):
        post(collector, root, f"name {number}")
        post(collector, root, "comment", f"value {number}")
    collector.wait_until_settled()
    assert collector.metric("feedback_outcomes_total", outcome="invalid") == 1
    assert not results_on(backend.trace(root.trace_id), "LLM_JUDGE")
    wait_until(lambda: collector.metric("exported_total", signal="logs") == 3 + 121)  # those that came, and the rest
    assert collector.metric("feedback_total") == 122
    assert collector.call("GET", "/metrics").body.count(b"\ntracegrade_feedback_total") < 50


def test_a_thumbs_down_gets_one_diagnosis_and_traces_are_kept_only_while_a_rule_asks(serve, backend):
    collector = register_diagnosis(serve(backend, start=False))
    collector.start().wait_for_log("because a rule asks for human.thumbs")
    early, late, liked = (rag(f"A secret {word}") for word in ("early", "late", "liked"))
    post(collector, early[0])
    collector.send([*early, *late, *liked])
    collector.wait_until_settled()
    collector.stop()
    collector.start()
    post(collector, liked[0], value=True)
    post(collector, late[0])
    said(backend, late[0], source="CODE")
    post(collector, late[0], source_id="someone else")
    collector.wait_until_settled()
    for root, word in (early[0], "early"), (late[0], "late"):
        [(holder, event)] = said(backend, root, source="CODE")
        assert (event[LABEL], event["tracegrade.selected_by"]) == (f"3 spans: A secret {word}", "rule")
        assert holder.parent_span_id == root.span_id
    assert not results_on(backend.trace(liked[0].trace_id), "CODE")
    assert (collector.metric("targeted_results_total"), collector.metric("results_total")) == (1, 0)

    assert collector.run("scorers", "stop", "diagnosis").returncode == 0
    wait_until(lambda: not list((collector.folder / "data").glob("feedback.db*")))


def test_a_kept_trace_is_wiped_after_its_time_and_later_feedback_gets_no_diagnosis(serve, backend):
    collector, trace = register_diagnosis(serve(backend, start=False, feedback_seconds=4)).start(), rag("A secret")

    def is_on_disk():
        return any(b"A secret" in file.read_bytes() for file in (collector.folder / "data").glob("feedback.db*"))

    collector.send(trace)
    wait_until(is_on_disk)
    wait_until(lambda: not is_on_disk())
    post(collector, trace[0])
    collector.wait_until_settled()
    assert said(backend, trace[0]) and not results_on(backend.trace(trace[0].trace_id), "CODE")
    assert collector.metric("feedback_outcomes_total", outcome="not_kept") == 1


def test_an_address_given_as_a_value_reaches_the_backend_but_no_store_or_metric(serve, backend):
    collector, trace = serve(backend), rag()
    collector.send(trace)
    post(collector, trace[0], "contact", "ada@example.com")
    [(_, event)] = said(backend, trace[0])
    assert event["gen_ai.evaluation.score.label"] == "ada@example.com"
    assert [label.value for label in wait_until(lambda: stored(collector).labels)] == ["other"]
    assert collector.metric("feedback_total", value="other") == 1


def test_a_comment_that_was_cut_within_an_emoji_is_taken(serve, backend):
    collector, trace = serve(backend), rag()
    collector.send(trace)
    post(collector, trace[0], rationale="Useless \ud83d")
    assert said(backend, trace[0])[0][1][WHY].startswith("Useless")


def test_feedback_in_the_request_of_its_unsampled_trace_is_not_taken_for_the_root(serve, backend):
    collector, (root, *children) = serve(backend), rag()
    thumbs = json.dumps({"trace_id": root.trace_id.hex(), "name": "thumbs", "value": False}).encode()
    assert collector.post(request([root, *children]).SerializeToString() + feedback_in_json(thumbs)).status == 200
    [(holder, _)] = wait_until(lambda: results_on(backend.trace(root.trace_id), "HUMAN"))
    assert holder.parent_span_id == root.span_id
