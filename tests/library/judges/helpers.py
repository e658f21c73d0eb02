"""Small traces, and the runner as the collector uses it."""

import asyncio
import itertools
import json
import os

from tests.support.provider import failure
from tracegrade import Trace
from tracegrade.scoring.case import Case
from tracegrade.scoring.runner import Runner
from tracegrade.traces.formats.encoding import encode_origin, encode_span

_clock = itertools.count(1_700_000_000_000_000_000, 1_000_000)


def step(kind, inputs=None, outputs=None, name=None, **attributes):
    values = {"mlflow.spanType": kind, "mlflow.spanInputs": inputs, "mlflow.spanOutputs": outputs} | attributes
    return name or kind.lower(), {key: json.dumps(value) for key, value in values.items() if value is not None}


def search(documents):
    return step("RETRIEVER", {"query": "q"}, documents)


def tool(name, arguments, result="done"):
    return step("TOOL", arguments, result, name)


def chat(messages, reply, **inputs):
    messages = [{"role": role, "content": content} for role, content in messages]
    completion = {"choices": [{"message": {"role": "assistant", "content": reply}}]}
    return step("CHAT_MODEL", {"messages": messages, **inputs}, completion)


def traced(question="How long do returns take?", answer="Thirty days.", *steps, session=None):
    trace_id, root, start = os.urandom(16), os.urandom(8), next(_clock)

    def span(name, attributes, start, **ids):
        return encode_span(trace_id=trace_id, name=name, start=start, end=next(_clock), attributes=attributes, **ids)

    spans = [span(*one, next(_clock), span_id=os.urandom(8), parent_id=root) for one in steps]
    inputs = None if question is None else {"question": question}
    spans.append(span(*step("CHAIN", inputs, answer, "app", **{"session.id": session}), start, span_id=root))
    return Trace([(encode_origin({"service.name": "shop"}, "test"), spans)])


def score(scorer, trace=None, **given):
    return asyncio.run(Runner(scorer).ascore(Case(trace, **given)))


def score_together(pairs):
    async def run():
        return await asyncio.gather(*(Runner(scorer).ascore(case) for scorer, case in pairs))

    return asyncio.run(run())


def score_many(scorer, count, prefix="answer"):
    return score_together([(scorer, Case(outputs=f"{prefix} {number}")) for number in range(count)])


def value(outcome):
    assert outcome.skip is None and outcome.error is None, outcome
    [feedback] = outcome.feedbacks
    return feedback.value


def error_code(outcome):
    """Checks too that the failure left no verdict."""
    assert outcome.skip is None and outcome.passed is None
    assert [feedback.value for feedback in outcome.feedbacks] == [None]
    return outcome.error.error_code


def at_once(status, message="scripted failure", **error):
    """A failure that may be retried with no wait."""
    return failure(status, message, retry_after=0, **error)
