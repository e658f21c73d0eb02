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
