"""The three ways to send feedback, and a way to read it back."""

import json
import os
import subprocess
import sys
import time

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from tests.support.spans import attributes, pairs

EVENT = "gen_ai.evaluation.result"
DIAGNOSIS = """
from tracegrade import ScorerSamplingConfig, scorer

@scorer
def diagnosis(trace):
    return f"{len(trace.data.spans)} spans: {trace.answer}"

rule = ScorerSamplingConfig(sample_rate=0, also_when="human.thumbs = 'false'")
diagnosis.register().start(sampling_config=rule)
"""


def post(collector, root, name="thumbs", value=False, headers=None, **fields):
    body = json.dumps({"trace_id": root.trace_id.hex(), "name": name, "value": value} | fields).encode()
    reply = collector.post(body, "/v1/feedback", "application/json", **headers or {})
    assert (reply.status, reply.body) == (200, b"{}"), reply


def log_record(root, name="thumbs", label="false", source="HUMAN", **fields):
    request = ExportLogsServiceRequest()
    said = {"gen_ai.evaluation.name": name, "gen_ai.evaluation.score.label": label, "tracegrade.source": source}
    request.resource_logs.add(resource={"attributes": pairs({"service.name": "web"})}).scope_logs.add().log_records.add(
        event_name=EVENT, trace_id=root.trace_id, time_unix_nano=time.time_ns(), attributes=pairs(said), **fields
    )
    return request


def from_python(collector, roots, name="thumbs", value=False):
    """From a process of its own, which has nothing but the endpoint."""
    calls = [f"log_feedback(trace_id={root.trace_id.hex()!r}, name={name!r}, value={value!r})" for root in roots]
    script = "\n".join(["from tracegrade import log_feedback", *calls])
    environment = os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=60)


def by_each_way(collector, roots):
    """Three thumbs-down on each trace, named `python`, `http` and `log`."""
    from_python(collector, roots, "python")
    for root in roots:
        post(collector, root, "http")
        assert collector.post(log_record(root, "log", span_id=b"made up!"), "/v1/logs").status == 200


def register_diagnosis(collector):
    """A scorer that runs on each thumbs-down, and tells what it was given."""
    (collector.folder / "register.py").write_text(DIAGNOSIS)
    subprocess.run([sys.executable, "register.py"], cwd=collector.folder, env=collector.variables(), check=True)
    return collector


def results_on(spans, source="HUMAN"):
    """Each assessment from this source, as the span that has it and its event's attributes."""
    found = [(span, attributes(event)) for span in spans for event in span.events if event.name == EVENT]
    return [(span, event) for span, event in found if event["tracegrade.source"] == source]
