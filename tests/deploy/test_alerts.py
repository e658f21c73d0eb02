"""The alert rules and the dashboard, on a real Prometheus that scrapes real collectors.

The rules run as shipped, except that every time in them is 200 times shorter.
"""

import contextlib
import itertools
import json
import re
import threading
import time

import pytest
import yaml

from tests.deploy.support import DEPLOY, ROOT, compose, rendered
from tests.support.backend import Answer, Backend
from tests.support.provider import Provider, failure
from tests.support.score_api import ScriptedApi
from tests.support.servers import wait_until
from tests.support.spans import rag, request

SPEED = 200
RULES = (DEPLOY / "prometheus/alerts.yaml").read_text()
ALERTS = {rule["alert"] for group in yaml.safe_load(RULES)["groups"] for rule in group["rules"] if "alert" in rule}
CHECKS = """
@scorer
def helpful(outputs: str):
    return "no" if "bad" in outputs else "yes"

@scorer
def fragile(outputs: str):
    if "odd" in outputs:
        raise ValueError("odd")
    if "bad" in outputs:
        raise Skip("not worth a look")
    return 0.5

@scorer
def diagnosis(outputs: str):
    return 1 / ("odd" not in outputs)

for check in helpful, fragile:
    check.register().start(sampling_config=ScorerSamplingConfig(1))
diagnosis.register().start(sampling_config=ScorerSamplingConfig(also_when="service = 'other'"))
"""


def quickened(rules):
    seconds = {"m": 60, "h": 3600, "d": 86400}
    rules = re.sub(r"\b(\d+)([mhd])\b", lambda found: f"{int(found[1]) * seconds[found[2]] * 1000 // SPEED}ms", rules)
    return rules.replace(" * 60 ", f" * {60 / SPEED} ")


class Fleet:
    """Collectors under steady traffic, each in a namespace of its own. They are well until `break_down`."""

    def __init__(self, network, serve, stack):
        from confluent_kafka.admin import AdminClient, NewTopic

        brokers = network.kafka(compose("compose.yaml", "compose.cluster.yaml")["kafka"])
        self.brokers = brokers
        admin = AdminClient({"bootstrap.servers": brokers})
        [created] = admin.create_topics([NewTopic("tracegrade.spans", 2, config={"retention.ms": "20000"})]).values()
        created.result(60)
        self.provider, self.picky, self.fickle = stack.enter_context(Provider()), Backend(), Backend()
        stack.callback(self.picky.stop)
        stack.callback(self.fickle.stop)
        self.api = ScriptedApi()
        stack.callback(self.api.stop)
        judged = {"scorers": "checks.py,safety@0.1", "budget": "1000000000000 tokens/day", "judge_cache_days": 0}
        options = {
            "prod": (self.fickle, {"kafka_brokers": brokers, **self.api.settings}),
            "apps": (self.picky, {"environment": self.provider.env(), "metric_labels": "service.version", **judged}),
            "blocked": (self.fickle, {"journal_mb": 30}),
            "small": (self.picky, {"memory_mb": 2}),
        }
        self.collectors = {
            name: serve(backend, code=CHECKS, data_dir=network.folder / name, **settings)
            for name, (backend, settings) in options.items()
        }
        self.broken, self._done = False, threading.Event()
        self._sender = threading.Thread(target=self._send)
        self._sender.start()
        stack.callback(self.stop_sending)

    def break_down(self):
        from confluent_kafka import Producer

        self.broken = True
        producer = Producer({"bootstrap.servers": self.brokers})
        producer.produce("tracegrade.spans", b"not OTLP")
        producer.flush(30)
        self.provider.answer = lambda call: failure(401)
        self.api.script = lambda call: (400, "{}")
        # The rules' windows are seconds here, so tries must come more often than the longest backoff.
        self.fickle.answer = lambda attempt: Answer(503, retry_after=1)
        self.picky.answer = lambda attempt: Answer(400) if any(one.name == "poison" for one in attempt.spans) else None
        root, *children = rag()
        root.name = "poison"
        self.collectors["apps"].send([root, *children], "other")

    def stop_sending(self):
        self._done.set()
        self._sender.join()

    def _send(self):
        serial = itertools.count()

        def traces(count, word="bad", every=10, **options):
            answers = (f"Answer {n} is {'good' if n % every else word}." for n in itertools.islice(serial, count))
            return [span for answer in answers for span in rag(answer, **options)]

        apps = self.collectors["apps"]
        while not self._done.wait(0.25):
            apps.send(traces(10), "shop", **{"service.version": "1"})
            apps.send(traces(10, every=2) * 2, "always-poor")  # and it sends every span twice
            # A good past, then little traffic, which all fails.
            apps.send(traces(1, every=1) if self.broken else traces(10), "quiet")
            for name in "prod", "blocked", "small":
                self.collectors[name].post(request(traces(2)))
            if self.broken:
                apps.send(traces(10, every=2), "shop", **{"service.version": "2"})
                apps.send(traces(10, "odd", every=1), "other")
                self.collectors["blocked"].post(request(traces(2, padding=1_500_000)))
                self.collectors["small"].post(request(traces(2, padding=200_000)[1::3]))  # roots never come


def firing(prometheus):
    """Every alert that has fired so far, as its labels."""
    return [found["metric"] for found in prometheus.query('max_over_time(ALERTS{alertstate="firing"}[1h])')]


def expanded(query):
    return re.sub(r"\$\w+", ".*", query.replace("$__rate_interval", "5m"))


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_alerts_are_silent_when_all_is_well_and_each_fires_for_its_fault(network, serve, tmp_path):
    with contextlib.ExitStack() as stack:
        fleet = Fleet(network, serve, stack)
        targets = {
            f"127.0.0.1:{collector.http_port}": {"namespace": name, "pod": "evals-tracegrade-0"}
            for name, collector in fleet.collectors.items()
        }
        prometheus = network.prometheus(targets, quickened(RULES))
        # Long enough for the slowest rule to have fired, and for every service to have a baseline.
        passes = 'tracegrade_results_total{namespace="apps", scorer="helpful", verdict="pass"}'
        waited = f"count({passes} offset 4s > 200) == 3"
        wait_until(lambda: prometheus.query(waited), 90)
        # Prometheus begins to evaluate some seconds before it begins to scrape.
        assert [
            alert for alert in firing(prometheus) if "instance" in alert or alert["alertname"] != "TracegradeDown"
        ] == []

        fleet.break_down()

        def fired():
            return {(alert["alertname"], alert["namespace"]) for alert in firing(prometheus) if "namespace" in alert}

        expected = {
            ("TracegradeQualityDropped", "apps"),
            ("TracegradeJudgeFailing", "apps"),
            ("TracegradeScorerFailing", "apps"),
            ("TracegradeSpansParked", "apps"),
            ("TracegradeExportFailing", "blocked"),
            ("TracegradeForwardingStuck", "blocked"),
            ("TracegradeDamageFound", "prod"),
            ("TracegradeBacklogGrowing", "blocked"),
            ("TracegradeJournalNearlyFull", "blocked"),
            ("TracegradeRefusingRequests", "blocked"),
            ("TracegradeScoreWritesFailing", "prod"),
            ("TracegradeShedding", "small"),
            ("TracegradeKafkaLagNearRetention", "prod"),
        }
        wait_until(lambda: expected <= fired(), 90, lambda: expected - fired())
        assert {alert for alert in fired() if alert[1] in ("apps", "small")} <= expected

        def culprits(name, *labels):
            return {tuple(map(alert.get, labels)) for alert in firing(prometheus) if alert["alertname"] == name}

        dropped = {("shop", "helpful", "2"), ("shop", "helpful", None), ("quiet", "helpful", None)}
        wait_until(lambda: culprits("TracegradeQualityDropped", "service", "scorer", "service_version") == dropped)
        assert culprits("TracegradeJudgeFailing", "scorer") == {("safety",)}
        wait_until(lambda: culprits("TracegradeScorerFailing", "scorer") == {("fragile",), ("diagnosis",)})
        check_queries(prometheus, tmp_path)
        check_metrics_page(fleet.collectors.values())

        fleet.stop_sending()
        fleet.collectors["small"].kill()
        expected.add(("TracegradeDown", "small"))
        wait_until(lambda: expected <= fired())
        assert {name for name, _ in expected} == ALERTS
        assert {rule["health"] for rule in prometheus.rules()} == {"ok"}
        assert "Expanding alert template failed" not in network.log("prometheus")


def check_queries(prometheus, tmp_path):
    """Every query of the dashboard and of the chart finds data."""
    dashboard = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
    for target in (target for panel in dashboard["panels"] for target in panel.get("targets", ())):
        query, now = expanded(target["expr"]), time.time()
        series = prometheus.query(query)
        assert any(one["value"][1] != "NaN" for one in series), query
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= series[0]["metric"].keys(), query
        if target.get("exemplar"):
            assert prometheus.api("query_exemplars", query=query, start=now - 300, end=now), query
    for variable in dashboard["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert prometheus.api(f"label/{label}/values", **{"match[]": metric}), variable["query"]
    scaling = {"enabled": True, "prometheus": prometheus.url}
    objects = rendered(
        tmp_path, {"backend": "http://jaeger:4317", "kafka": {"brokers": "a:9092"}, "autoscaling": scaling}
    )
    assert len(prometheus.query(objects["ScaledObject"][0]["spec"]["triggers"][0]["metadata"]["query"])) == 1


def check_metrics_page(collectors):
    """The page has exactly the metrics that a collector can serve."""
    pages = "".join(collector.call("GET", "/metrics").body.decode() for collector in collectors)
    assert documented("tracegrade_") == set(re.findall(r"^# TYPE (tracegrade_\w+)", pages, re.M))


def documented(prefix):
    return set(re.findall(rf"^\| `({prefix}\w+)`", (ROOT / "docs/metrics.md").read_text(), re.M))


def test_every_alert_is_documented():
    assert documented("Tracegrade") == ALERTS


def test_every_served_metric_is_documented(serve):
    page = serve(budget="1000 tokens/day").call("GET", "/metrics").body.decode()
    served = set(re.findall(r"^# TYPE (tracegrade_\w+)", page, re.M))
    assert len(served) > 20 and served <= documented("tracegrade_")
