"""Categories in `/metrics`."""

from tests.support.servers import wait_until
from tests.support.spans import attributes, rag

CHECKS = """
import uuid

@scorer
def chatty(trace):
    return uuid.uuid4().hex

@scorer
def topic(trace):
    return "billing" if trace.service == "shop" else "returns"

@scorer
def checked(trace):
    return "fail"
"""


def test_categories_are_counted_and_free_text_crowds_out_only_itself(serve, backend):
    collector = serve(backend, code=CHECKS)
    collector.send([span for _ in range(120) for span in rag()])
    wait_until(lambda: collector.metric("categories_total", name="chatty") == 120)
    collector.send(last := rag(), service="desk")
    assert attributes(backend.wait_for(last[0]))["tracegrade.verdict"] == "fail"

    wait_until(lambda: collector.metric("categories_total", name="topic") == 121)
    assert collector.metric("categories_total", name="topic", service="shop", category="billing") == 120
    assert collector.metric("categories_total", name="topic", service="desk", category="returns") == 1
    assert collector.metric("categories_total", name="chatty", category="other") == 21
    assert collector.metric("categories_total", name="checked") == 0
    assert collector.metric("results_total", scorer="checked", verdict="fail") == 121
