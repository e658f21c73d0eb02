"""A damaged record, a fault of our own code or a full disk costs only itself."""

import resource
import sys

import psutil
import pytest

from tests.collector.scorer_files import SHAPE, STORY
from tests.support.backend import Answer
from tests.support.damage import replace_text, sql, zero_root_page
from tests.support.servers import wait_until
from tests.support.spans import attributes, rag, request, span


def test_a_damaged_record_is_set_aside_and_what_it_was_part_of_is_not_scored(serve, backend):
    collector = serve(backend, code=SHAPE + STORY, settle_seconds=600, session_idle_seconds=0.5, hold_seconds=600)
    data = collector.settings["data_dir"]
    whole, (root, retriever, llm) = rag(session="intact"), rag()
    lost_turn, next_turn = rag("30 days", session="chat"), rag("two", session="chat")
    for spans in [root, llm], [retriever, *lost_turn], whole + next_turn:
        collector.send(spans)
    collector.kill()
    replace_text(data / "journal.db", b'"30 days"', b'"90 days"')

    collector.start(settle_seconds=0.2).wait_until_settled()
    assert attributes(backend.wait_for(whole[0]))["eval.shape"].startswith("answer:3:")
    assert attributes(backend.wait_for(root))["tracegrade.skipped.shape"].startswith("damaged")
    [skipped] = wait_until(lambda: backend.evaluations(next_turn[0]))
    assert "damaged" in attributes(skipped)["tracegrade.skipped.story"]
    assert not backend.trace(lost_turn[0].trace_id)
    [kept] = (data / "damaged").iterdir()
    assert retriever.span_id in kept.read_bytes() and kept.stat().st_mode & 0o077 == 0 and str(kept) in collector.log
    assert collector.metric("damaged_total") == collector.metric("discarded_total", reason="damaged_record") == 1


def test_a_restart_remembers_which_traces_lost_a_part(serve, backend):
    collector = serve(backend, code=SHAPE, settle_seconds=600, hold_seconds=600)
    root, retriever, llm = rag()
    collector.send([retriever])
    collector.kill()
    replace_text(collector.settings["data_dir"] / "journal.db", retriever.span_id, bytes(8))
    collector.start(settle_seconds=0.2).wait_until_settled()
    assert collector.stop() == 0
    collector.start().send([root, llm])
    assert attributes(backend.wait_for(root))["tracegrade.skipped.shape"].startswith("damaged")


def test_damage_to_the_records_of_progress_loses_no_span(serve, backend):
    collector = serve(backend, code=SHAPE, scorers="checks.py@0.5", settle_seconds=600, hold_seconds=600, redact="all")
    traces = [rag() for _ in range(40)]
    collector.send(spans := [each for trace in traces for each in trace])
    wait_until(lambda: backend.spans)
    collector.send([span("so that the marks are on disk")])
    collector.kill()
    all_settled = "03" * len(spans)
    sql(
        collector.settings["data_dir"] / "journal.db",
        f"""REPLACE INTO marks VALUES (1, x'{all_settled}', (SELECT checksum FROM marks WHERE record = 1));
            INSERT INTO closed VALUES (1, 1e300, x'c1c1', NULL); INSERT INTO receipts VALUES (1, 0, 'text', 7);
            UPDATE state SET value = 'text'""",
    )
    collector.start(settle_seconds=0.2)
    backend.wait_for_all(spans)
    assert collector.metric("damaged_total", store="journal") == 3


@pytest.mark.parametrize("collector_runs", [False, True], ids=["by resend", "by the collector"])
def test_parked_spans_survive_damage_to_their_file(serve, backend, collector_runs):
    backend.answer = lambda attempt: Answer(400)
    collector = serve(backend)
    collector.send([intact := span("intact"), span("damaged")])
    collector.wait_until_settled()
    collector.stop()
    replace_text(parked := collector.settings["data_dir"] / "parked.db", b"damaged", b"DAMAGED")
    zero_root_page(parked, "sqlite_sequence")
    backend.answer = lambda attempt: None
    if collector_runs:
        assert collector.start().metric("damaged_total", store="parked") == 1
    resent = collector.run("resend")
    assert resent.returncode == 0 and "set aside" in resent.stderr and backend.spans == [intact]


# No input is known that makes our code raise, so this plants a fault in two of its stages.
FAULTS = """
from tracegrade_collector.processors import chain
from tracegrade_collector.table.table import TraceTable

def fail_on(owner, method, word, spans_of):
    sound = getattr(owner, method)
    def faulty(*arguments):
        if any(word in span for span in spans_of(*arguments)):
            raise ValueError(word)
        return sound(*arguments)
    setattr(owner, method, faulty)

fail_on(TraceTable, "arrived", b"breaks the router", lambda table, arrival: [item.raw for item in arrival.spans])
fail_on(chain, "annotate", b"breaks a processor", lambda departure: [span for _, span in departure.spans])
"""


def test_a_fault_of_our_own_costs_scores_and_no_spans(serve, backend, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    collector = serve(backend, code=SHAPE, environment={"PYTHONPATH": str(tmp_path)})
    traces = rag("breaks the router"), rag("breaks a processor"), rag()
    for trace in traces:
        collector.send(trace)
    collector.wait_until_settled()
    assert ["eval.shape" in attributes(backend.wait_for(trace[0])) for trace in traces] == [False, False, True]
    assert (len(backend.spans), collector.metric("internal_errors_total")) == (9, 2)
    assert "ValueError" in collector.log and "breaks" not in collector.log


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux sets the limits of another process")
def test_a_full_disk_refuses_senders_and_readiness_until_there_is_room(serve, backend):
    collector = serve(backend)
    process = psutil.Process(collector.process.pid)
    process.rlimit(resource.RLIMIT_FSIZE, (2**14, resource.RLIM_INFINITY))
    assert collector.post(request(rag())).status == 503
    reply = collector.call("GET", "/readyz")
    assert reply.status == 503 and b"cannot write journal.db" in reply.body

    process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    wait_until(lambda: collector.call("GET", "/readyz").status == 200)
    collector.send(trace := rag())
    collector.wait_until_settled()
    assert backend.spans == trace and collector.metric("damaged_total") == 0
