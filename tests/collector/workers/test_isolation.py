"""A scorer that misbehaves costs its own result, and nothing else."""

import psutil
import pytest

from tests.collector.scorer_files import judge_calls
from tests.support.servers import wait_until
from tests.support.spans import assessments, attributes, rag

HEALTHY = """
import asyncio, ctypes, os, re, sys, time

@scorer
def before(): return True

{kind}def faulty(outputs: str):
    if outputs == "poison":
        {fault}
    return True
faulty = scorer(faulty, timeout=1)

@scorer
def after(): return True
"""
FAULTS = {
    "raises": ("", "raise KeyError('gone')", "KeyError: 'gone'"),
    "nan": ("", "return float('nan')", "NaN"),
    "repeats a name": ("", "return [Feedback(name='x', value=1), Feedback(name='x', value=2)]", "two Feedbacks"),
    "returns a dict": ("", "return {'score': 1}", "Feedback(value={...})"),
    "panics": ("", "raise type('Panic', (BaseException,), {})('in Rust')", "Panic: in Rust"),
    "cancels itself": ("async ", "asyncio.current_task().cancel(); await asyncio.sleep(1)", "cancelled"),
    "calls exit": ("", "sys.exit(3)", "SystemExit"),
    "ends the process": ("", "os._exit(7)", "exited with status 7"),
    "segfaults": ("", "ctypes.string_at(0)", "signal 11"),
    "sleeps": ("", "time.sleep(600)", "timed out after 1 s"),
    "holds the interpreter": ("", "re.match('(a+)+b', 'a' * 99)", "timed out after 1 s"),
    "awaits for ever": ("async ", "await asyncio.Event().wait()", "timed out after 1 s"),
    "blocks its loop": ("async ", "time.sleep(600)", "timed out after 1 s"),
    "ends the process while others wait": ("async ", "os._exit(7)", "exited with status 7"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_scorer_gets_an_error_for_itself_alone(serve, backend, fault):
    kind, statement, cause = FAULTS[fault]
    collector = serve(backend, code=HEALTHY.format(kind=kind, fault=statement))
    for _ in range(2):  # the second time, it is known to be at fault, and runs elsewhere
        roots = [rag(answer)[0] for answer in ("fine", "poison", "fine")]
        collector.send(roots)
        first, poisoned, last = (backend.wait_for(root, 60) for root in roots)

        got = attributes(poisoned)
        assert cause in got["tracegrade.error.faulty"]
        assert (got["eval.before"], got["eval.after"], got["tracegrade.verdict"]) == (True, True, "error")
        event = assessments(poisoned)["faulty"]
        assert event["error.type"] and "gen_ai.evaluation.score.value" not in event and "eval.faulty" not in got
        for healthy in first, last:
            assert assessments(healthy).keys() == {"before", "faulty", "after"}
            assert attributes(healthy)["tracegrade.verdict"] == "pass"
    assert collector.metric("results_total", scorer="faulty", verdict="error") == 2


def test_a_scorer_that_waits_gets_concurrency_and_is_called_once_a_trace(serve, backend, tmp_path):
    code = """
    import os, time

    @scorer
    def own_llm(trace):
        with open("calls", "a") as calls:
            print(trace.trace_id, file=calls)
        while not os.path.exists("go"):
            time.sleep(0.2)
        return True

    @scorer
    def quick(): return True
    """
    collector = serve(backend, code=code)
    collector.send(roots := [rag()[0] for _ in range(60)])
    wait_until(lambda: len(judge_calls(tmp_path)) == 60)
    assert collector.metric("results_total", scorer="quick") == 60
    (tmp_path / "go").touch()
    assert all(assessments(backend.wait_for(root)).keys() == {"own_llm", "quick"} for root in roots)
    assert len(judge_calls(tmp_path)) == 60


def test_a_leaking_worker_is_replaced(serve, backend):
    code = "import os\nkept = []\n@scorer\ndef leak():\n    kept.append(b'x' * 2**21)\n    return os.getpid()"
    collector = serve(backend, code=code, worker_memory_mb=10)
    processes = set()
    for _ in range(3):
        collector.send(roots := [rag()[0] for _ in range(10)])
        processes |= {attributes(backend.wait_for(root))["eval.leak"] for root in roots}
    assert len(processes) >= 3


def test_killing_a_worker_costs_no_result(serve, backend):
    collector = serve(backend, code="@scorer\ndef check(): return True")
    for worker in collector.workers():
        worker.kill()
    collector.send(trace := rag())
    assert attributes(backend.wait_for(trace[0]))["eval.check"] is True


def test_a_hung_worker_does_not_outlive_a_killed_collector(serve, backend, tmp_path):
    collector = serve(backend, code="import time\n@scorer\ndef hang():\n    open('hung', 'w')\n    time.sleep(600)")
    collector.send(rag())
    wait_until((tmp_path / "hung").exists)
    workers = collector.workers()
    collector.kill()

    def running(worker):
        try:
            return worker.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert workers
    wait_until(lambda: not any(map(running, workers)))


def test_a_hung_scorer_does_not_take_the_memory_of_healthy_ones(serve, backend):
    code = """
    import asyncio

    @scorer
    async def hangs(): await asyncio.sleep(600)

    @scorer
    async def healthy(): return True
    """
    collector = serve(backend, code=code, memory_mb=8, settle_seconds=0)
    for sent in range(10, 210, 10):
        collector.send([each for _ in range(10) for each in rag(padding=20_000)])
        wait_until(lambda: collector.metric("results_total", scorer="healthy") == sent)  # noqa: B023
    assert collector.metric("results_total", scorer="healthy", verdict="pass") == 200
    assert collector.metric("skips_total", scorer="hangs", reason="overloaded") > 100


def test_calls_that_block_an_event_loop_are_each_made_once(serve, backend, tmp_path):
    code = """
    import time

    @scorer
    async def judge(trace):
        with open("calls", "a") as calls:
            print(trace.trace_id, file=calls)
        time.sleep(0.3)
        return True
    """
    collector = serve(backend, code=code, scorer_timeout_seconds=2)
    collector.send([rag()[0] for _ in range(12)])
    collector.wait_until_settled()
    assert len(judge_calls(tmp_path)) == collector.metric("results_total", verdict="pass") == 12


@pytest.mark.slow
def test_scorers_that_cannot_keep_up_are_shed_and_no_span_is_lost(serve, backend):
    code = """
    import time

    @scorer
    def heavy():
        end = time.process_time() + 0.02
        while time.process_time() < end: pass
    """
    collector = serve(backend, code=code, workers=1, hold_seconds=4, memory_mb=64, settle_seconds=0)
    sent = []

    def shedding():
        sent.extend(roots := [rag("x" * 10_000)[0] for _ in range(20)])
        collector.send(roots)
        return collector.metric("skips_total", reason="overloaded")

    wait_until(shedding, 20)
    assert len(collector.workers()) == 1 and "cannot keep up" in collector.log
    backend.wait_for_all(sent)


def test_a_worker_that_is_killed_while_it_loads_does_not_stop_start_up(serve, backend):
    code = """
    import os

    if not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), 9)

    @scorer
    def check(): return True
    """
    serve(backend, code=code).send(trace := rag())
    assert attributes(backend.wait_for(trace[0]))["eval.check"] is True
