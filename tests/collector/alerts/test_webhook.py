"""Alerts of a real collector, at a real webhook."""

import json

from tests.support.results import CHECKS, Webhook, everything_stored, stored, traffic, turn, wait_for_rows
from tests.support.servers import wait_until


def test_one_message_for_a_rise_and_one_for_the_recovery_across_a_crash_and_an_outage(serve, backend):
    with Webhook() as webhook:
        collector = serve(backend, code=CHECKS, alert_webhook=webhook.url, metric_labels="service.version")
        traffic(collector, 400, version="1")
        wait_for_rows(collector, 400)
        assert collector.stop() == 0
        collector.start()  # with its baseline

        webhook.status = 503
        failures = traffic(collector, 120, version="2", bad_tier="gold")
        wait_until(lambda: collector.metric("alert_posts_total", outcome="failed"))
        assert collector.metric("quality_dropped", scorer="helpful", service="shop", service_version="2") == 1
        webhook.is_open.clear()
        webhook.status, attempts = 200, webhook.attempts
        wait_until(lambda: webhook.attempts > attempts)
        collector.send(trace := turn("bad"), "another")
        backend.wait_for_all(trace)  # while the webhook hangs
        webhook.is_open.set()

        rise = webhook.wait_for(1)
        assert (rise["status"], rise["service"], rise["scorer"]) == ("firing", "shop", "helpful")
        assert rise["slice"]["customer.tier"] == "gold" and "customer.tier=gold" in rise["text"]
        assert rise["trace_ids"] and set(rise["trace_ids"]) <= failures and rise["trace_ids"][0] in rise["text"]

        wait_until(lambda: collector.metric("alert_posts_total", outcome="delivered"))
        traffic(collector, 20, version="2", bad_tier="gold")
        wait_for_rows(collector, 541)
        collector.kill()
        collector.start()
        traffic(collector, 400, version="2", every=400)
        assert webhook.wait_for(2)["status"] == "resolved"
        collector.wait_until_settled()
        assert collector.metric("quality_dropped") == 0
        assert len(webhook.messages) == 2
        assert "Cannot post an alert" in collector.log and "SECRETPATH" not in collector.log
        assert b"SECRETPATH" not in everything_stored(collector)


def test_alerts_need_no_results_to_be_kept(serve, backend):
    with Webhook() as webhook:
        collector = serve(backend, code=CHECKS, alert_webhook=webhook.url, results_days=0)
        traffic(collector, 200)
        failures = traffic(collector, 100, bad_tier="gold")
        assert set(webhook.wait_for(1)["trace_ids"]) & failures
        assert len(stored(collector)) == 0


def test_a_bad_address_is_refused_without_being_shown(serve):
    refusal = serve(start=False, alert_webhook="hooks.example.com/SECRETPATH").run("serve")
    assert refusal.returncode and "TRACEGRADE_ALERT_WEBHOOK" in refusal.stderr and "SECRETPATH" not in refusal.stderr


def test_planted_text_reaches_neither_the_webhook_nor_the_store(serve, backend):
    """Each text is short and in every trace, so that only knowing what it is can keep it out."""
    code = """
    @scorer
    def helpful(outputs: str):
        return Feedback(value="no", rationale=f"It says {outputs[-11:]}.") if "bad" in outputs else "yes"

    @scorer
    def echo(trace):
        return trace.root.get_attribute("app.contact")
    """
    with Webhook() as webhook:
        collector = serve(backend, code=code, alert_webhook=webhook.url, metric_labels="app.contact")
        for numbers in [*([number] for number in range(12)), range(12, 200), range(200, 260)]:
            spans = []
            for number in numbers:
                attributes = {
                    "app.contact": f"planted-{number}@example.com",
                    "app.inbox": "planted@example.com",
                    "app.ticket": f"planted-{number}",
                    "user.id": "planted-regular",
                    "enduser.pseudo.id": "planted-regular",
                    "app.accountId": "planted-account",
                    "client.address": "planted.example.com",
                    "session.id": "planted-session",
                    "mlflow.traceTag.username": "planted-name",
                    "input.value": "planted prompt",
                    "gen_ai.prompt.0.content": "planted prompt",
                    "gen_ai.system_instructions": "planted prompt",
                    "retrieval.documents.0.document.content": "planted document",
                    "app.q": "planted prompt",
                    "metadata.steps.0.note": "planted-note",
                    "app.answer": "planted answer",
                    "mlflow.traceTag.document": "planted document",
                    "customer.tier": "gold",
                }
                answer = "planted bad, QUOTED-WORD" if number >= 200 else "planted answer"
                root, retriever, llm = turn(answer, attributes, question="planted prompt")
                [documents] = (pair.value for pair in retriever.attributes if pair.key == "mlflow.spanOutputs")
                documents.string_value = json.dumps([{"page_content": "planted document", "metadata": {}}])
                spans += [root, retriever, llm]
            collector.send(spans, **{"user.email": "planted@example.com", "host.owner": "planted@example.com"})
            wait_for_rows(collector, numbers[-1] + 1)
        posted = json.dumps(webhook.wait_for(1))
        assert "planted" not in posted and "QUOTED" not in posted
        everything = everything_stored(collector)
        assert b"gold" in everything and b"QUOTED-WORD" in everything
        assert b"planted" not in everything
