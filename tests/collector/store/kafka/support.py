"""Scorers that tell how much of a trace or a session they were given, and ways to read their results."""

import os

from tests.support.spans import assessments, rag, request
from tracegrade_collector.store.kafka.records import key_of, partition_of

PARTITIONS = 6
PASSWORD = "correct-horse-battery"
CHECKS = """
@scorer
def span_count(trace):
    return len(trace.data.spans)
"""
SESSION_CHECKS = """
@scorer
def turn_count(session):
    return len(session)
"""


def trace_on(partition, **options):
    """A trace whose key belongs on this partition."""
    while partition_of(key_of(trace_id := os.urandom(16)), PARTITIONS) != partition:
        pass
    return rag(trace_id=trace_id, **options)


def scores(backend, *traces, name="span_count"):
    """Every value that the backend got for these traces, repeats included."""
    found = [assessments(span) for trace in traces for span in backend.trace(trace[0].trace_id)]
    return [each[name].get("gen_ai.evaluation.score.value") for each in found if name in each]


def record(spans, **more):
    """For `Broker.write`."""
    return {"key": spans[0].trace_id.hex(), "value": request(spans).SerializeToString()} | more


def flat(traces):
    return [span for trace in traces for span in trace]
