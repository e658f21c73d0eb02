"""Text on which redaction is slow costs only its own request, and only a bounded time."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import spans as build
from tests.support.backend import Backend
from tests.support.collector import Collector
from tests.support.servers import wait_until

WHOLE = "[REDACTED:custom]"
# Exponential, quadratic, and two that only a backtracking engine can run.
PATTERNS = [r"(a+)+$", r"\w+@corp", r"(?<=badge )\d+", r"\b(\d)\1{3}\b"]


@pytest.fixture(scope="module")
def relay(tmp_path_factory):
    backend = Backend()
    folder = tmp_path_factory.mktemp("patterns")
    collector = Collector(folder, backend, redact="email", redact_patterns="\n".join(PATTERNS)).start()
    yield collector, backend
    collector.kill()
    backend.stop()
    assert "Traceback" not in collector.log


def through(relay, texts):
    collector, backend = relay
    spans = [build.span("step", None, {"text": text}) for text in texts]
    collector.send(spans)
    return [build.attributes(backend.wait_for(span))["text"] for span in spans]


def helpers(collector):
    return [child for child in collector.workers() if "tracegrade_collector.offload" in child.cmdline()]


def test_values_that_a_pattern_cannot_finish_are_masked_whole_and_the_others_as_usual(relay):
    """Each would take years, and at a quarter of a second each they would outlast the sender's patience."""
    endless = [f"{'a' * 60}! {number}" for number in range(300)]
    in_json = json.dumps({"bad": endless[0], "good": "badge 4711"})
    got = through(relay, [*endless, in_json, "b" * 300_000, "badge 4711, pin 7777, jane@example.com", "word " * 9000])
    assert got[:300] == [WHOLE] * 300
    assert json.loads(got[300]) == {"bad": WHOLE, "good": f"badge {WHOLE}"}
    assert got[301:] == [WHOLE, f"badge {WHOLE}, pin {WHOLE}, [REDACTED:email]", "word " * 9000]
    assert "masked whole" in relay[0].log


def test_others_are_served_while_a_request_is_stuck_and_a_helper_that_dies_costs_nothing(relay):
    collector, _ = relay
    for helper in helpers(collector):
        helper.kill()
    through(relay, ["a" * 60 + "!"])
    stuck = [helper for helper in helpers(collector) if helper.status() != psutil.STATUS_ZOMBIE]
    for helper in stuck:
        helper.suspend()
    with ThreadPoolExecutor(1) as sender:
        slow = sender.submit(through, relay, ["a" * 60 + "?"])
        for _ in range(5):
            assert collector.call("GET", "/healthz").status == 200
            assert through(relay, ["badge 4711"]) == [f"badge {WHOLE}"]
        assert not slow.done()
        for helper in stuck:
            helper.kill()
        assert slow.result() == [WHOLE]


def test_helpers_end_with_a_killed_collector(relay):
    through(relay, ["word " * 9000])
    started = helpers(relay[0])
    relay[0].kill()
    assert started
    wait_until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in started))
