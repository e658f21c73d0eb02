"""What the scoring service gives up when its workers fall behind. The strain is set by hand, so no test races it."""

import asyncio

import pytest

from tests.support.spans import rag, request
from tracegrade.otlp.groups import split
from tracegrade_collector.scoring import Request
from tracegrade_collector.scoring.service import ScoringService
from tracegrade_collector.settings import Settings
from tracegrade_collector.store.opening import open_store
from tracegrade_collector.telemetry.metrics import Metrics

CHECKS = """
from tracegrade import *

for name, more in ("sampled", {}), ("ruled", {"also_when": "service = 'shop'"}), ("learning", {"suspect_rate": 0.9}):
    config = ScorerSamplingConfig(1 if name == "sampled" else 0.01, **more)
    scorer(lambda outputs: True, name=name).register().start(sampling_config=config)
"""


def unsampled():
    """A trace that only a rate of 1 samples."""
    spans = rag()
    trace_id, payload = spans[0].trace_id, request(spans).SerializeToString()
    packed = split(payload), []
    return Request(key=trace_id, trace_id=trace_id, traces=[packed], size=len(payload), point=0.5, quiet=0)


async def ways_under(strain, settings):
    metrics = Metrics()
    store = open_store(settings, metrics, lambda salt: None, for_backend=False)
    service, finals = ScoringService(settings, store, metrics), []
    try:
        await service.active.load()
        for _ in range(10):
            service.submit(unsampled())
        service.targeting.strain = strain
        service.tick()
        while len(finals) < 10:
            finals += [update for update in await service.updates() if update.is_final]
    finally:
        service.close()
        await store.close()
    return {result.selected_by for update in finals for result in update.results}


@pytest.mark.parametrize(
    ("strain", "ways"), [(0, {"sample", "rule", "suspect"}), (0.5, {"sample", "rule"}), (0.9, {"sample"})]
)
def test_queued_traces_lose_their_suspects_and_then_their_rules(strain, ways, tmp_path):
    (tmp_path / "checks.py").write_text(CHECKS)
    (tmp_path / "data").mkdir()
    settings = Settings(scorers=str(tmp_path / "checks.py"), data_dir=tmp_path / "data")
    assert asyncio.run(ways_under(strain, settings)) == ways
