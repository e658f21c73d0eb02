"""Scorers and judges with less capacity than the traffic, and many of them side by side."""

import os
from collections import Counter

import psutil
import pytest

from tests.support.provider import Provider, Reply, failure
from tests.support.servers import wait_until
from tests.support.spans import assessments, attributes, rag, span
from tracegrade.scoring.sampling import sample_point


@pytest.fixture
def provider(monkeypatch):
    with Provider() as server:
        yield server.use(monkeypatch)


def distinct(count, **options):
    return [rag(os.urandom(8).hex(), **options)[0] for _ in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["refuses", "is limited"])
def test_a_judge_over_capacity_scores_a_random_share_and_wastes_no_call(serve, backend, provider, limit):
    answered = []

    def answer(call):
        if limit == "refuses" and provider.in_flight > 4:
            return failure(429)
        answered.append(call)
        return Reply(delay=0.3)

    provider.answer = answer
    limits = "openai=720" if limit == "is limited" else None
    collector = serve(backend, scorers="safety", scorer_timeout_seconds=5, hold_seconds=20, judge_rate_limits=limits)
    collector.send(roots := distinct(1000))
    wait_until(lambda: collector.metric("skips_total", reason="overloaded") > 500)
    collector.wait_until_settled()

    events = {
        root.trace_id: event for root in roots if (event := assessments(*backend.trace(root.trace_id)).get("safety"))
    }
    rates = {trace_id: event["tracegrade.sample_rate"] for trace_id, event in events.items()}
    assert len(events) == collector.metric("results_total", verdict="pass") == 1000 - collector.metric("skips_total")
    assert len(events) == len(answered)
    assert all(sample_point(trace_id) < rate * 1.00001 for trace_id, rate in rates.items())
    thinned = [root for root in roots if rates.get(root.trace_id, 0) < 1]
    lowest = min(rates.values())
    assert all(root.trace_id in rates for root in thinned if sample_point(root.trace_id) < lowest * 0.99999)
    assert lowest < 0.5 and "cannot keep up" in collector.log


def test_a_judge_is_not_delayed_by_a_hung_model_or_by_users_code(serve, backend, provider):
    code = """
    import time

    safety = Safety()
    hung = Fluency(model="openai:/hung")
    slow_rule = RelevanceToQuery(pass_if=lambda value: time.sleep(600))
    slow_vote = make_scorer_ensemble(name="vote", scorers=[Safety()], ensemble_fn=lambda values: time.sleep(600))
    own_rule = Guidelines(name="own_rule", guidelines="Be kind.", pass_if=lambda value: value == "yes")
    """
    provider.answer = lambda call: Reply(delay=600) if call.body["model"] == "hung" else None
    collector = serve(backend, code=code, judge_concurrency=8)
    for sent in 20, 40:
        collector.send(distinct(20))
        for name in "safety", "own_rule":
            wait_until(lambda: collector.metric("results_total", scorer=name, verdict="pass") == sent)  # noqa: B023
    assert collector.metric("results_total", verdict="error") == 0


@pytest.mark.slow
def test_a_backlog_that_an_outage_left_is_scored_whole(serve, backend, provider):
    provider.delay = 0.05
    collector = serve(backend, scorers="safety", memory_mb=16, judge_concurrency=4, settle_seconds=0)
    collector.send(roots := distinct(1))
    backend.wait_for(roots[0])
    backend.stop()

    def is_left_unread():
        return collector.metric("journal_lag_seconds") > 1.5

    for _ in range(30):
        traces = [rag(os.urandom(8).hex(), padding=200_000) for _ in range(5)]
        roots += [trace[0] for trace in traces]
        collector.send([each for trace in traces for each in trace])
        wait_until(lambda: collector.metric("results_total") == len(roots) or is_left_unread())  # noqa: B023
    backend.start()
    collector.wait_until_settled()
    assert collector.metric("results_total", verdict="pass") == len(roots)


def test_waiting_scorers_share_workers_and_a_model_is_loaded_where_it_runs(serve, backend, tmp_path):
    quick = "import os\nfrom tracegrade import scorer\n@scorer\ndef quick(): return os.getpid()"
    (tmp_path / "quick.py").write_text(quick)
    awaits = "@scorer\nasync def awaits{}():\n    await asyncio.sleep(0.01)\n    return os.getpid()\n"
    sleeps = "@scorer\ndef sleeps{}():\n    time.sleep(0.7)\n    return os.getpid()\n"
    code = "import asyncio, os, time\nWEIGHTS = b'x' * 200_000_000\n"
    code += "".join(awaits.format(n) for n in range(20))
    (tmp_path / "sleepy.py").write_text(
        "import os, time\nfrom tracegrade import scorer\n" + "".join(sleeps.format(n) for n in range(10))
    )
    collector = serve(backend, code=code, scorers="checks.py,quick.py,sleepy.py", workers=1)
    collector.send(first := distinct(1))
    assert len(assessments(backend.wait_for(first[0], 60))) == 31
    wait_until(lambda: len(collector.workers()) <= 2)

    collector.send(second := distinct(1))
    got = attributes(backend.wait_for(second[0], 60))
    processes = Counter(value for key, value in got.items() if key.startswith("eval."))
    assert sorted(processes.values()) == [1, 30]
    assert psutil.Process(int(got["eval.quick"])).memory_info().rss < 150e6


@pytest.mark.parametrize(
    ("kind", "wait", "seconds", "traces"),
    [("", "pass", 0.55, 7), ("", "time.sleep(0.3)", 0.1, 30), ("async ", "await asyncio.sleep(0.3)", 0.1, 30)],
)
def test_a_scorer_that_computes_gets_no_false_timeouts(serve, backend, kind, wait, seconds, traces):
    code = f"""
    import asyncio, time

    @scorer(timeout=2.5)
    {kind}def heavy():
        {wait}
        left = {seconds}
        while left > 0:  # it counts only the time for which it has the interpreter
            start = time.perf_counter()
            sum(range(1000))
            left -= min(time.perf_counter() - start, 0.004)
        return True
    """
    collector = serve(backend, code=code, hold_seconds=300)
    collector.send(distinct(traces))
    collector.wait_until_settled()
    assert collector.metric("results_total", verdict="pass") == traces


def test_a_scorer_that_blocks_its_loop_costs_its_neighbours_nothing(serve, backend):
    code = """
    import asyncio, time

    @scorer(timeout=1)
    async def healthy():
        await asyncio.sleep(0.1)
        return True

    @scorer
    async def blocks(): time.sleep(600)
    """
    collector = serve(backend, code=code)
    for sent in 5, 10:
        collector.send(distinct(5))
        wait_until(lambda: collector.metric("results_total", scorer="healthy", verdict="pass") == sent)  # noqa: B023


def test_hung_threads_take_no_others_and_end_with_their_worker(serve, backend):
    code = """
    import asyncio, os, time

    @scorer(timeout=1)
    async def hangs():
        open("pid", "w").write(str(os.getpid()))
        await asyncio.gather(*(asyncio.to_thread(time.sleep, 600) for _ in range(40)))

    @scorer(timeout=10)
    async def healthy():
        await asyncio.sleep(0.3)
        return await asyncio.to_thread(bool, 1)
    """
    collector = serve(backend, code=code)
    collector.send(roots := distinct(1))
    got = attributes(backend.wait_for(roots[0]))
    assert got["eval.healthy"] is True and "timed out" in got["tracegrade.error.hangs"]
    wait_until(lambda: not psutil.pid_exists(int((collector.folder / "pid").read_text())))


def test_a_filter_whose_pattern_never_ends_costs_its_own_scorer(serve, backend):
    code = """
    @scorer
    def picky(): return True

    @scorer
    def other(): return True

    picky.register().start(sampling_config=ScorerSamplingConfig(1, "name RLIKE '(a+)+b'"))
    other.register().start(sampling_config=ScorerSamplingConfig(1))
    """
    collector = serve(backend, code=code)
    root = rag()[0]
    root.name = "a" * 99
    collector.send([root])
    got = attributes(backend.wait_for(root))
    assert got["eval.other"] is True and "RLIKE" in got["tracegrade.error.picky"]


ACME = """
import os

os.environ["OPENAI_API_KEY"] = "set-by-the-file"

@register_dialect
class Acme(Dialect):
    markers = {"acme.step"}
    type_key, types = "acme.step", {"request": "CHAIN"}
    input_keys, output_keys = ("acme.asked",), ("acme.said",)

@scorer
def length(outputs): return len(outputs)
"""


def test_a_files_dialect_and_variables_reach_other_workers_and_stripping(serve, backend, provider):
    collector = serve(backend, code=ACME, scorers="checks.py,safety", strip_content=True)
    for padding in 0, 2_000_000:  # a large batch is stripped in another process
        content = {"acme.asked": "ZEBRA?", "acme.said": "ZEBRA.", "acme.notes": "ZEBRA" + " " * padding}
        collector.send([root := span("chat", None, {"acme.step": "request"} | content)])
        got = attributes(arrived := backend.wait_for(root))
        assert (got["eval.length"], got["eval.safety"], got["acme.step"]) == (6, "yes", "request")
        assert b"ZEBRA" not in arrived.SerializeToString()
    assert provider.calls[0].headers["authorization"] == "Bearer set-by-the-file"


def test_a_dialect_that_cannot_be_stripped_stops_start_up(serve, backend):
    code = ACME.replace('markers = {"acme.step"}', "def matches(self, span): return span.name == 'chat'")
    done = serve(backend, code=code, strip_content=True, start=False).run("serve")
    assert done.returncode == 2 and "cannot strip the dialect Acme" in done.stderr
