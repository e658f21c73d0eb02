import contextlib
import threading
import time

import pytest

from tests.chaos.ledger import Ledger
from tests.chaos.peers import ChaosBackend, ChaosJudge
from tests.chaos.run import chaos_collector, wait_for_sessions
from tests.chaos.stream import Stream
from tests.support.servers import wait_until

USUAL = 800  # spans a second
MEMORY_MB, JOURNAL_MB = 96, 8


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_ten_times_the_usual_load_is_pushed_back_and_then_forgotten(tmp_path, protocol):
    ledger, one_at_a_time = Ledger(), threading.Lock()
    flooding_since = None

    def at_three_times_the_usual_load(attempt):
        # A busy machine may not reach the flood's rate, so the backend slows down until the flood outruns it.
        slowdown = max(1, (time.monotonic() - flooding_since) / 10) if flooding_since else 1
        with one_at_a_time:
            time.sleep(slowdown * len(attempt.spans) / (3 * USUAL))

    with contextlib.ExitStack() as stack:
        judge, backend = stack.enter_context(ChaosJudge(ledger, seed=1)), ChaosBackend(ledger, protocol)
        stack.callback(backend.close)
        backend.answer = at_three_times_the_usual_load
        caps = {"memory_mb": MEMORY_MB, "journal_mb": JOURNAL_MB, "max_request_mb": 4}
        collector = chaos_collector(tmp_path, backend, judge, **caps)
        stack.callback(collector.kill)
        idle = collector.start().memory()
        peaks = {"memory": 0, "journal": 0}

        def pushed_back_often():
            peaks["memory"] = max(peaks["memory"], collector.memory() - idle)
            peaks["journal"] = max(peaks["journal"], collector.metric("journal_bytes"))
            return flood.pushed_back >= 200

        flooding_since = time.monotonic()
        with contextlib.closing(flood := Stream(collector, ledger, 10 * USUAL, senders=8)):
            wait_until(pushed_back_often, 90, "senders are pushed back")
        flooding_since = None
        assert peaks["memory"] < MEMORY_MB * 2**20
        assert JOURNAL_MB * 2**20 / 2 < peaks["journal"] <= JOURNAL_MB * 2**20

        collector.wait_until_settled()
        wait_until(lambda: not collector.metric("shedding"))
        flooded, scored = ledger.traces, ledger.outcomes["whole", "score"]
        with contextlib.closing(calm := Stream(collector, ledger, USUAL)):
            wait_until(lambda: ledger.traces > flooded + 300)
        collector.wait_until_settled()
        wait_for_sessions(ledger)

    assert calm.pushed_back == 0
    assert ledger.outcomes["whole", "score"] - scored == ledger.traces - flooded
    assert ledger.audit() == []
    assert "Traceback" not in collector.log
