"""Spans of traces with no GenAI span, and what happens when one turns out to have some."""

import os
import sqlite3
import subprocess
import sys
import time

import pytest

from tests.collector.scorer_files import SHAPE
from tests.support import corpus
from tests.support.servers import wait_until
from tests.support.spans import ENTRY, attributes, rag, span
from tracegrade.otlp.groups import join
from tracegrade.traces import read_traces
from tracegrade_collector.scoring.screening import Clues

ANSWER = "Returns take 30 days."


def web_request(name="POST /ask"):
    """As [root, query], and the GenAI spans under that root."""
    root = span(name, None, {"http.request.method": "POST"}, kind="SPAN_KIND_SERVER")
    query = span("SELECT", root, {"db.system.name": "postgresql"})
    return [root, query], rag(trace_id=root.trace_id, parent_span_id=root.span_id)


def shape_of(got):
    return attributes(got).get("eval.shape")


def test_ordinary_spans_leave_unassembled_and_genai_spans_in_time_still_find_their_root(serve, backend):
    collector = serve(backend, code=SHAPE, settle_seconds=2, hold_seconds=600)
    (root_first, genai_last), (root_last, genai_first) = web_request(), web_request()
    plain = [*web_request()[0], span("rootless", parent_span_id=os.urandom(8))]
    collector.send([*plain, *root_first, *genai_first])
    collector.send([*genai_last, *root_last])
    collector.wait_until_settled(timeout=20)
    assert [shape_of(backend.wait_for(each[0])) for each in (root_first, root_last)] == [f"POST /ask:5:{ANSWER}"] * 2
    assert [backend.wait_for(each) for each in plain] == plain and len(backend.spans) == 13
    assert (collector.metric("traces_closed_total"), collector.metric("traces_seen_total")) == (2, 4)
    assert collector.metric("scorer_traces_total", stage="filtered") == 2


@pytest.mark.parametrize("restart", [False, True])
def test_scorers_see_the_ordinary_spans_that_left_before_the_first_genai_span(serve, backend, restart):
    collector = serve(backend, code=SHAPE)
    (root, query), genai = web_request()
    ended, background = web_request("GET /ended")
    queued, worker = web_request("POST /jobs")
    worker[0].flags = ENTRY
    collector.send([query, *ended, *queued, *(span("other") for _ in range(2000))])
    collector.send([span("SELECT again", root)])
    collector.wait_until_settled()
    if restart:
        with sqlite3.connect(collector.settings["data_dir"] / "journal.db") as db:  # or they would wait and leave again
            wait_until(lambda: not db.execute("SELECT 1 FROM records").fetchall())
        db.close()
        collector.kill()
        collector.start()
    collector.send([*genai, root, *background, *worker])
    collector.wait_until_settled(timeout=20)
    assert shape_of(backend.wait_for(root)) == f"POST /ask:6:{ANSWER}"
    assert [shape_of(late) for late in backend.evaluations(ended[0])] == [f"GET /ended:5:{ANSWER}"]
    assert shape_of(backend.wait_for(worker[0])) == f"answer:3:{ANSWER}" and not backend.evaluations(queued[0])
    assert restart or backend.repeats() == 0


FILTERED = """
from tracegrade.scoring.sampling import ScorerSamplingConfig

for name, text in {filters}.items():
    @scorer(name=name)
    def check():
        return True
    check.register().start(sampling_config=ScorerSamplingConfig(1, text))
"""


def serve_filters(serve, backend, filters, **settings):
    collector = serve(backend, start=False, **settings)
    (script := collector.folder / "register.py").write_text(
        "from tracegrade import *" + FILTERED.format(filters=filters)
    )
    subprocess.run([sys.executable, script], env=collector.variables(), check=True)
    return collector.start()


@pytest.mark.parametrize(("asks", "assembled"), [("name = 'GET /cart'", 2), ("span.type = 'TOOL'", 0)])
def test_ordinary_traces_are_assembled_only_if_a_filter_can_ask_for_them(serve, backend, asks, assembled):
    collector = serve_filters(serve, backend, {"picky": asks, "any": "status = 'OK'"})
    cart, other = span("GET /cart"), span("GET /")
    collector.send([span("SELECT", cart), cart, other])
    collector.wait_until_settled()
    found = [key for each in backend.spans for key in attributes(each) if "eval." in key]
    assert (found, collector.metric("traces_closed_total")) == (["eval.picky"] if assembled else [], assembled)


def test_a_scorer_writes_no_skip_on_a_trace_that_its_filter_excludes(serve, backend):
    filters = {
        "ours": "name = 'answer'",
        "theirs": "name = 'other'",
        "like": "name RLIKE '^a'",
        "unlike": "name RLIKE '^b'",
    }
    collector = serve_filters(serve, backend, filters, settle_seconds=60, max_trace_age_seconds=0.1)
    root = rag()[0]
    collector.send([root])
    wait_until(lambda: collector.send([span("step", root)]) or backend.spans)
    skipped = {key for key in attributes(backend.wait_for(root)) if key.startswith("tracegrade.skipped.")}
    assert skipped == {"tracegrade.skipped.ours", "tracegrade.skipped.like"}


def test_every_genai_trace_of_the_corpus_has_a_clue():
    clues, traces = Clues([], []), [trace for case in corpus.cases() for trace in read_traces(case.folder)]
    traces = [trace for trace in traces if trace.is_genai and not trace.log_groups()]  # a log record is clue enough
    for trace in traces:
        trace_ids = [b"id"] * sum(len(spans) for _, spans in trace.groups())
        assert clues.find(join(trace.groups()), trace.groups(), trace_ids, {b"id"}), trace
    assert len(traces) > 300


def test_a_trace_whose_ordinary_steps_go_on_for_longer_than_the_hold_time_is_scored(serve, backend):
    collector = serve(backend, code=SHAPE, hold_seconds=0.5)
    (root, _), genai = web_request()
    until = time.monotonic() + 1.2
    wait_until(lambda: collector.send([span("step", root)]) or time.monotonic() > until)
    collector.send([*genai, root])
    collector.wait_until_settled()
    assert any(map(shape_of, backend.spans))


@pytest.mark.parametrize("restart", [False, True])
def test_a_trace_whose_early_spans_were_evicted_from_disk_is_skipped(serve, backend, restart):
    collector = serve(backend, code=SHAPE, journal_mb=1)
    (root, query), genai = web_request()
    for sent in [query], *([span("large", None, {"blob": "x" * 200_000})] for _ in range(4)):
        collector.send(sent)
        collector.wait_until_settled()
    with sqlite3.connect(collector.settings["data_dir"] / "journal.db") as db:
        wait_until(lambda: db.execute("SELECT count(*) FROM ordinary_spans").fetchone()[0] < 4)
    collector.send(genai)
    if restart:
        wait_until(lambda: collector.metric("open_traces"))
        collector.stop()
        collector.start()
    collector.send([root])
    assert "evicted" in attributes(backend.wait_for(root))["tracegrade.skipped.shape"]
