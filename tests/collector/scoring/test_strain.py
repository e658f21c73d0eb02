"""What the scoring service gives up when its workers fall behind. The strain is set by hand, so no test races it."""

import asyncio
import random

import pytest

from tests.collector.table.test_table import World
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


async def results_under(strain, requests, folder):
    (folder / "checks.py").write_text(CHECKS)
    (folder / "data").mkdir()
    settings, metrics = Settings(scorers=str(folder / "checks.py"), data_dir=folder / "data"), Metrics()
    store = open_store(settings, metrics, lambda salt: None, for_backend=False)
    service, finals = ScoringService(settings, store, metrics), []
    try:
        await service.active.load()
        for each in requests:
            service.submit(each)
        service.targeting.strain = strain
        service.tick()
        while len(finals) < len(requests):
            finals += [update for update in await service.updates() if update.is_final]
    finally:
        service.close()
        await store.close()
    return [result for update in finals for result in update.results]


@pytest.mark.parametrize(
    ("strain", "ways"), [(0, {"sample", "rule", "suspect"}), (0.5, {"sample", "rule"}), (0.9, {"sample"})]
)
def test_queued_traces_lose_their_suspects_and_then_their_rules(strain, ways, tmp_path):
    results = asyncio.run(results_under(strain, [unsampled() for _ in range(10)], tmp_path))
    assert {result.selected_by for result in results} == ways


def test_weighing_by_the_recorded_rates_counts_the_traces_that_were_shed(tmp_path):
    world, rng = World(), random.Random(1)
    for shedding, count in (False, 100), (True, 800):
        world.table.shedding, world.table.spared = shedding, 1 / 4
        for root in (rag()[0] for _ in range(count)):
            root.trace_id = rng.randbytes(16)
            world.send(root)
    world.wait(10)
    results = [each for each in asyncio.run(results_under(1, world.requests, tmp_path)) if each.scorer == "sampled"]
    rates = [each.sample_rate for each in results if not each.skip]
    assert len(results) == 900 and set(rates) == {1, 1 / 4} and rates.count(1) == 100
    assert sum(1 / rate for rate in rates) == pytest.approx(900, abs=150)  # three standard errors
