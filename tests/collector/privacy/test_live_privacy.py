"""What a real collector lets through to the backend, the judge and the disk."""

import json

from tests.collector.privacy import planted
from tests.library.scoring.test_rules import PERSONAL
from tests.support import corpus
from tests.support import spans as build
from tests.support.servers import wait_until
from tracegrade.otlp import json_codec
from tracegrade.otlp.signals import Signal

VALUES = [*(values[0] for values in PERSONAL.values()), "EMP-48213"]


def on_disk(collector):
    return b"".join(file.read_bytes() for file in (collector.folder / "data").rglob("*") if file.is_file())


def test_planted_personal_data_reaches_no_backend_judge_or_disk(serve, backend, provider):
    collector = serve(
        backend,
        environment=provider.env(),
        scorers="pii_detection,retrieval_groundedness,conversational_safety",
        redact="email,phone,card,ssn,ip,secret",
        redact_patterns=r"EMP-\d+",
        session_idle_seconds=0.3,
    )
    text = "\n".join(["Details:", *VALUES])
    spans = build.rag(text, text, session=VALUES[0])
    plain = [build.span("GET /")]  # no scorer looks at it
    backend.stop()  # so that everything is still in the journal
    for signal, request in planted.requests(text, spans).items():
        collector.export(request, signal)
    document = json_codec.to_document(planted.traces(text, plain))
    assert collector.post(json.dumps(document).encode(), content_type="application/json").status == 200
    wait_until(lambda: len(provider.calls) >= 2, what="both judges are asked")
    stored = on_disk(collector)
    backend.start()
    backend.wait_for_all(spans + plain)
    wait_until(lambda: {attempt.signal for attempt in backend.accepted} == set(Signal))
    assert collector.stop() == 0

    places = {
        "disk": stored + on_disk(collector),
        "judge": json.dumps([call.body for call in provider.calls], ensure_ascii=False).encode(),
        "backend": b"".join(attempt.request.SerializeToString() for attempt in backend.attempts),
    }
    assert all(b"[REDACTED:card]" in content for content in places.values())
    places["log"] = collector.log.encode()
    assert [(place, value) for place in places for value in VALUES if value.encode() in places[place]] == []
    found = build.assessments(*backend.trace(spans[0].trace_id))["pii_detection"]
    assert found["gen_ai.evaluation.explanation"].endswith("email, phone, ssn, credit_card, ip_address.")


def test_with_strip_content_the_scores_of_the_corpus_arrive_and_its_text_does_not(serve, backend):
    code = """
        @scorer
        def answer_length(outputs: str): return Feedback(value=len(outputs.strip()), rationale=outputs)
    """
    collector = serve(backend, code=code, strip_content=True, settle_seconds=2, trace_timeout_seconds=4)
    sent, expected = b"", []
    for case in corpus.cases():
        for request in case.requests:
            assert collector.post(request.body, f"/v1/{request.signal}", request.content_type).status == 200
            sent += request.body
        expected += case.expected
    answered = {trace["trace_id"]: len(trace["answer"]) for trace in expected if trace["answer"]}

    def length(trace_id):
        found = build.assessments(*backend.trace(trace_id)).get("answer_length", {})
        return found.get("gen_ai.evaluation.score.value")

    wait_until(lambda: all(map(backend.trace, answered)), 60)
    assert collector.stop() == 0
    assert {trace_id: length(trace_id) for trace_id in answered} == answered

    texts = {text for trace in expected for text in (trace["question"], trace["answer"], *trace["documents"]) if text}
    # The longest piece that reads the same under any escaping.
    pieces = {
        max("".join(c if c.isascii() and (c.isalnum() or c == " ") else "|" for c in t).split("|"), key=len)
        for t in texts
    }
    pieces = {piece.encode() for piece in pieces if len(piece) >= 12}
    received = b"".join(attempt.request.SerializeToString() for attempt in backend.attempts)
    assert sum(piece in sent for piece in pieces) > 0.9 * len(pieces) > 0
    assert [piece for piece in pieces if piece in received] == []
