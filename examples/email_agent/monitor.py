"""Starts the same scorers on live traffic, and sends some to the collector of `tracegrade serve`."""

import os

from agent_v2 import write_email
from checks import SCORERS
from crm import REQUESTS

from tracegrade import ScorerSamplingConfig

os.environ.setdefault("OTEL_SERVICE_NAME", "email-agent")
os.environ.setdefault("OTEL_EXPORTER_OTLP_ENDPOINT", "http://localhost:4318")

for scorer in SCORERS:
    rate = 1.0 if scorer.name == "safety" else 0.5
    live = scorer.register()
    live.start(sampling_config=ScorerSamplingConfig(sample_rate=rate))

for request in REQUESTS:
    print(write_email(**request["inputs"]), end="\n\n---\n\n")
