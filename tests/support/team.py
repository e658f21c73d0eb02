"""A trace with sub-agents, and scorers of its parts."""

from tests.support.spans import request, span, typed
from tracegrade import Trace
from tracegrade.otlp.groups import split

REFUNDS = "span.type = 'TOOL' AND span.name = 'refund'"
BILLING = "span.type = 'AGENT' AND span.name = 'billing'"
CHECKS = f"""
@scorer(on_spans={REFUNDS!r})
def refund_is_small(span):
    if span.inputs["amount"] == 0:
        raise Skip("nothing was refunded")
    return span.inputs["amount"] <= 100

@scorer(on_spans={BILLING!r})
def billing_is_polite(outputs: str):
    return "yes" if "sorry" in outputs.lower() else "no"
"""


def team(*amounts, said="Sorry, it is refunded.", **root_fields):
    """[root, the billing agent, its model call, a refund for each amount]. The agent's own span has no content."""
    root = span("desk", None, typed("AGENT", {"question": "Why two charges?"}, "One is returned."), **root_fields)
    agent = span("billing", root, typed("AGENT"))
    reply = {"choices": [{"message": {"role": "assistant", "content": said}}]}
    llm = span("chat", agent, typed("CHAT_MODEL", {"messages": [{"role": "user", "content": "Refund it."}]}, reply))
    refunds = [
        span(
            "refund",
            agent,
            typed("TOOL", {"amount": amount}, "done"),
            start_time_unix_nano=llm.start_time_unix_nano + number,
        )
        for number, amount in enumerate(amounts, 1)
    ]
    return [root, agent, llm, *refunds]


def read(spans):
    return Trace.from_groups(split(request(spans).SerializeToString()))
