"""The table alone: no process, no disk and no clock."""

import json
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tests.support.feedback import results_on
from tests.support.spans import ENTRY, attributes, rag, span, typed
from tracegrade.annotation import Result
from tracegrade.annotation.encode import ROOT
from tracegrade.otlp.groups import Origin, split
from tracegrade.otlp.wire import attribute
from tracegrade.traces import Trace
from tracegrade_collector.feedback.desk import Desk
from tracegrade_collector.processors.annotate import annotate
from tracegrade_collector.receiver.feedback import feedback_in_json
from tracegrade_collector.scoring import Update
from tracegrade_collector.settings import Settings
from tracegrade_collector.store import SCORED, SENT, SETTLED, Record
from tracegrade_collector.table.actions import Cancel, Export, Finish, Mark, RecordTurn, Score
from tracegrade_collector.table.table import Arrival, TraceTable
from tracegrade_collector.table.trace import Item
from tracegrade_collector.telemetry.metrics import Metrics
from tracegrade_collector.workers.protocol import TraceSummary

ORIGIN = Origin(b"", b"")
SETTINGS = {(keep, hold): Settings(keep_rate=keep, hold_seconds=hold) for keep, hold in [(1, 20), (1, 0), (0, 20)]}
SETTLE, TIMEOUT = 6, 300


class World:
    """Plays the journal, one scorer and the backend. Its score is "<name of the root>:<number of spans>"."""

    trace_rate, session_rate = 1, 0

    def __init__(self, keep_rate=1, hold_seconds=20):
        self.settings = SETTINGS[keep_rate, hold_seconds]
        self.now = 0.0
        self.journal = []  # each record with its spans
        self.rows, self.copies, self.delivered = [], [None], {}
        self.requests, self.exports = [], []
        self.backend, self.turns = [], 0
        self.left = Counter()  # of each span as it was sent to us
        self.roots, self.labels, self.notes = {}, [], []  # the store of results, and what the desk is sending
        self.start(self.new_table())

    def note_roots(self, roots):
        for root in roots:
            if self.roots.setdefault(root.trace_id, root).is_entry > root.is_entry:
                self.roots[root.trace_id] = root

    def note_label(self, label):
        self.labels.append(label)

    def expects_results(self, point, trace):
        return True

    def new_table(self):
        return TraceTable(self.settings, self, lambda trace_id: None, Metrics())

    def start(self, table):
        if table is not getattr(self, "table", None):
            send, scored = lambda *note: self.notes.append(note), lambda received: self.mark([received.item], SCORED)
            self.desk = Desk(self.settings, table, self, send, self.mark, scored, Metrics())
        self.table = table
        table.assigned(self.rows)
        table.tick(self.now, exporter_is_full=False)
        for record, spans in self.journal:
            table.read_up_to(0, record.arrival)
            self.read(record, spans)
        self.wait(0)

    def send(self, *spans):
        record = Record(len(self.journal), "traces", 0, self.now, b"", 0, marks=bytearray(len(spans)))
        self.journal.append((record, spans))
        self.read(record, spans)

    def read(self, record, spans):
        by_trace = {}
        for index, (each, mark) in enumerate(zip(spans, record.marks, strict=True)):
            if each.name == "evaluation":
                item = Item.span(each.SerializeToString(), ORIGIN, record, index, bool(mark), 0)
                if mark != SETTLED:
                    self.desk.arrived(item, 0, record.arrival)
            elif not mark & SCORED:
                item = Item.span(each.SerializeToString(), ORIGIN, record, index, bool(mark), self.now)
                by_trace.setdefault(each.trace_id, []).append(item)
            elif not mark & SENT:  # the router forwards it
                self.left[each.SerializeToString()] += 1
                record.marks[index] = SETTLED
        for trace_id, items in by_trace.items():
            copy = self.table.needs_copy(trace_id, 0)
            copy = self.copies[copy] if isinstance(copy, int) else copy
            self.table.arrived(Arrival(trace_id, 0, record.arrival, items, [], copy))
        self.act()

    def wait(self, seconds):
        self.now += seconds
        self.table.read_up_to(0, self.now)
        self.desk.read_up_to(0, self.now)
        self.table.tick(self.now, exporter_is_full=False)
        self.act()

    def answer(self, request, passed=True):
        self.requests.remove(request)
        trace = Trace(*request.traces[0])
        value = f"{trace.root.name}:{len(trace.data.spans)}" if trace.root and not request.skip else "skip"
        result = Result("shape", {ROOT: attribute(9, "eval.shape", value)}, passed)
        summary = TraceSummary(bytes.fromhex(trace.root.span_id) if trace.root else b"", session_id="chat")
        # As when a filter excludes the trace.
        results = [] if passed is None and trace.root and trace.root.name.endswith("job") else [result]
        self.table.scored(Update(request, results, summary, True, self.delivered.get(request.key, ())))
        self.act()

    def acknowledge(self, export):
        self.exports.remove(export)
        self.left.update(item.raw for item in export.items if export.departure.spans)
        self.deliver(export.departure, lambda: self.desk.exported(export))
        self.table.acknowledged(export)
        self.act()

    def deliver(self, departure, done):
        annotate(departure)
        self.backend += [Span.FromString(raw) for _, raw in departure.spans]
        done()

    def look_up(self):
        """Whether the desk had a question."""
        trace_ids = self.desk.lookups()
        labels = {each: [label for label in self.labels if label.trace_id == each] for each in trace_ids}
        self.desk.looked_up(trace_ids, {each: (self.roots.get(each), labels[each]) for each in trace_ids})
        return bool(trace_ids)

    def act(self):
        while self.table.actions:
            match action := self.table.actions.popleft():
                case Score():
                    self.requests.append(action.request)
                case Cancel():
                    self.requests.remove(action.request)
                case Export():
                    self.desk.board(action)
                    self.exports.append(action)
                case Mark():
                    self.mark(action.items, action.flags)
                    if action.saved:
                        self.delivered.setdefault(action.saved.key, []).extend(action.saved.delivered)
                case RecordTurn():
                    self.turns += 1
                    self.table.acknowledged(action)
                case Finish():
                    self.finish(action)

    def finish(self, action):
        self.mark(action.items, SCORED)
        self.delivered.pop(action.key, None)
        if action.copy:
            self.table.copied(action, len(self.copies))
            self.copies.append(action.copy)
        self.rows += [action.row] if action.row else []
        if action.trace.root and action.trace.keep is not False:
            self.desk.note_roots([action.trace.root.as_root(action.trace.trace_id)])
        self.desk.look_again(action.trace.trace_id)

    def mark(self, items, flags):
        for item in items:
            if item.record:
                item.record.marks[item.index] |= flags

    def run(self, seconds=0):
        """Let time pass, with a scorer and a backend that answer at once."""
        self.wait(seconds)
        while self.requests or self.exports:
            self.answer(self.requests[0]) if self.requests else self.acknowledge(self.exports[0])
        while self.look_up() or self.notes:
            if self.notes:
                self.deliver(*self.notes.pop(0))

    def scores(self):
        """Each score, with the name of the span that has it."""
        return sorted((each.name, found) for each in self.backend if (found := attributes(each).get("eval.shape")))

    def marks(self):
        for record, spans in self.journal:
            if spans[0].name != "evaluation":
                yield from zip([each.SerializeToString() for each in spans], record.marks, strict=True)


def job(parent, name="job", **fields):
    """The spans of a queue's worker, as [entry, llm]."""
    fields = {
        "flags": ENTRY,
        "kind": "SPAN_KIND_CONSUMER",
        "end_time_unix_nano": parent.end_time_unix_nano + 10**10,
    } | fields
    entry = span(name, parent, typed("CHAIN", "Hi", "Hello"), **fields)
    return [entry, span("llm", entry, typed("LLM"))]


def feedback_on(about, name, is_on_span):
    fields = {"trace_id": about.trace_id.hex(), "name": name, "value": False}
    fields["span_id"] = about.span_id.hex() if is_on_span else None
    [(_, [raw])] = split(feedback_in_json(json.dumps(fields).encode()))
    return Span.FromString(raw)


def _traces():
    plain, failing = rag(trace_id=b"plain".zfill(16)), rag(trace_id=b"failing".zfill(16))
    failing[2].status.code = "STATUS_CODE_ERROR"
    gateway = span("gateway", trace_id=b"gateway".zfill(16))
    behind = rag(trace_id=gateway.trace_id, parent_span_id=gateway.span_id, flags=ENTRY)
    web = span("web", trace_id=b"web".zfill(16))
    twins = rag(trace_id=b"twins".zfill(16))
    twins += [span("twin", twins[0], span_id=twins[1].span_id)]
    return [plain, failing, [gateway, *behind], [web, *job(web), *job(web, "other job")], twins]


TRACES = _traces()


class TableMachine(RuleBasedStateMachine):
    @initialize(choice=st.sampled_from(list(SETTINGS)), traces=st.lists(st.integers(0, 4), min_size=1, max_size=2))
    def begin(self, choice, traces):
        self.world, self.keeps_all = World(*choice), choice[0] == 1
        self.spans = [each for number in traces for each in TRACES[number]]
        self.said = {}  # by name: the span that the feedback is about, and whether it says so

    @precondition(lambda self: self.spans)
    @rule(picks=st.lists(st.integers(0, 9), min_size=1, max_size=3), then=st.sampled_from([0, 0, SETTLE, 2 * SETTLE]))
    def spans_arrive(self, picks, then):
        self.world.send(*(self.spans[pick % len(self.spans)] for pick in picks))
        self.world.wait(then)

    @precondition(lambda self: self.spans)
    @rule(name=st.sampled_from("abc"), pick=st.integers(0, 9), is_on_span=st.booleans())
    def feedback_arrives_or_repeats(self, name, pick, is_on_span):
        """Feedback on a span comes once: until its trace is known, nobody can tell whether that span is the root."""
        name = f"step {len(self.said)}" if is_on_span else name
        about, _ = self.said.setdefault(name, (self.spans[pick % len(self.spans)], is_on_span))
        self.world.send(feedback_on(about, name, is_on_span))

    @precondition(lambda self: self.said)
    @rule()
    def the_store_of_results_answers(self):
        self.world.look_up()

    @precondition(lambda self: self.world.notes)
    @rule()
    def the_backend_acknowledges_feedback(self):
        self.world.deliver(*self.world.notes.pop(0))

    @rule(seconds=st.sampled_from([1, SETTLE, 20, TIMEOUT]))
    def time_passes(self, seconds):
        self.world.wait(seconds)

    @precondition(lambda self: self.world.requests)
    @rule(pick=st.integers(0, 3), passed=st.sampled_from([True, False, None]))
    def a_result_comes(self, pick, passed):
        self.world.answer(self.world.requests[pick % len(self.world.requests)], passed)

    @precondition(lambda self: self.world.exports)
    @rule(pick=st.integers(0, 3))
    def the_backend_acknowledges(self, pick):
        self.world.acknowledge(self.world.exports[pick % len(self.world.exports)])

    @precondition(lambda self: self.world.table.open_count)
    @rule()
    def memory_runs_out(self):
        self.world.table.shed(0, stalled_only=False)
        self.world.act()

    @precondition(lambda self: self.world.table.traces or self.said)
    @rule()
    def the_collector_is_killed_and_restarts(self):
        """The exports that were on their way are lost with it."""
        self.stop_resending()
        self.world.requests, self.world.exports, self.world.notes = [], [], []
        self.world.start(self.world.new_table())

    @precondition(lambda self: self.world.table.traces)
    @rule(comes_back=st.booleans())
    def the_partition_is_handed_over(self, comes_back):
        world = self.world
        self.stop_resending()
        world.table.revoked([0])
        world.desk.revoked([0])
        world.act()
        assert not world.requests and not world.table.traces
        world.run()
        world.start(world.table if comes_back else world.new_table())

    def stop_resending(self):
        """A late span's id is stored only once its trace has finished, so until then a re-sent one may repeat."""
        unfinished = {trace.trace_id for trace in self.world.table.traces}
        settled = [Span.FromString(raw) for raw, mark in self.world.marks() if mark & SCORED]
        self.spans = [each for each in self.spans if not (each.trace_id in unfinished and each in settled)]

    @invariant()
    def no_span_leaves_twice(self):
        assert max(self.world.left.values(), default=1) == 1

    @invariant()
    def no_span_is_forgotten_before_it_has_left(self):
        marks = list(self.world.marks())
        safe = {raw for raw, mark in marks if not mark & SENT} | set(self.world.left)
        assert not self.keeps_all or all(raw in safe for raw, _ in marks)

    def teardown(self):
        if not (world := getattr(self, "world", None)):
            return
        world.run(TIMEOUT)
        world.run(TIMEOUT)  # for feedback on a trace that has just been dropped
        assert not world.table.traces and all(record.settled for record, _ in world.journal)
        delivered = [(each, event["gen_ai.evaluation.name"]) for each, event in results_on(world.backend)]
        assert sorted(name for _, name in delivered) == sorted(self.said)
        for holder, name in delivered:
            about, is_on_span = self.said[name]
            assert holder.trace_id == about.trace_id and attributes(holder)[f"eval.{name}"] is False
            place = holder.parent_span_id if holder.name == "evaluation" else holder.span_id
            assert not is_on_span or place in (about.span_id, b"")
        sent = {raw for raw, _ in world.marks()}
        must_leave = sent if self.keeps_all else {raw for raw in sent if Span.FromString(raw).status.code == 2}
        assert all(world.left[raw] == 1 for raw in must_leave)
        scored = Counter(each.trace_id for each in world.backend if "eval.shape" in attributes(each))
        for root, *_ in TRACES[:2] if self.keeps_all else ():
            assert scored[root.trace_id] == 1 if root.SerializeToString() in sent else scored[root.trace_id] <= 1


TestTable = TableMachine.TestCase
TestTable.settings = settings(max_examples=150, stateful_step_count=26, deadline=None, derandomize=True, database=None)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.permutations(TRACES[2]), st.lists(st.floats(0, 5.9), min_size=4, max_size=4))
def test_a_trace_closes_once_and_whole_when_it_has_been_quiet_after_its_root(spans, gaps):
    world = World()
    for each, gap in zip(spans, gaps, strict=True):
        world.wait(gap)
        world.send(each)
    world.wait(SETTLE - 0.01)
    assert not world.requests
    world.run(0.02)
    assert [score for _, score in world.scores()] == ["gateway:4"]


def test_each_job_of_a_scored_request_is_scored_under_its_own_entry_span():
    world, request = World(), rag()
    first, second = job(request[0], "first"), job(request[0], "second")
    world.send(*request)
    world.run(SETTLE)
    world.send(*first, second[1])
    world.run(2 * SETTLE)
    world.send(second[0])
    world.run(2 * SETTLE)
    assert world.scores() == [("answer", "answer:3"), ("first", "first:2"), ("second", "second:2")]
    assert not world.table.traces


def test_a_job_that_starts_at_once_and_outlasts_the_settle_time_is_not_scored_in_parts():
    world, web = World(), span("web")
    entry, llm = job(web)
    world.send(web, llm)
    world.run(SETTLE)
    world.send(entry)
    world.run(2 * SETTLE)
    assert world.scores() == [("job", "job:2"), ("web", "web:1")]


def test_a_stream_that_outlasts_its_root_and_the_settle_time_is_scored_whole_on_that_root():
    world, web = World(hold_seconds=20), span("web")
    agent, llm = job(web, "agent", flags=0x100, kind="SPAN_KIND_INTERNAL")
    world.send(web, llm)
    world.run(SETTLE + 1)
    world.send(agent)
    world.run(2 * SETTLE)
    assert world.scores() == [("web", "web:3")]


def test_a_job_is_given_its_first_step_although_that_ended_inside_the_request():
    world, web = World(), span("web")
    entry, llm = job(web)
    world.send(web, span("first step", entry, end_time_unix_nano=web.end_time_unix_nano - 1))
    world.run(SETTLE)
    world.send(entry, llm)
    world.run(2 * SETTLE)
    assert ("job", "job:3") in world.scores() and not world.table.traces


def test_a_job_is_skipped_by_a_next_owner_that_lacks_the_copy_of_its_first_step():
    world, web = World(), span("web")
    entry, llm = job(web)
    world.send(web, span("first step", entry, end_time_unix_nano=web.end_time_unix_nano - 1))
    world.run(SETTLE)
    world.copies[-1] = None
    world.start(world.new_table())
    world.send(entry, llm, *job(web, "next"))
    world.run(2 * SETTLE)
    assert {("job", "skip"), ("next", "next:2")} <= set(world.scores())


def test_a_job_is_scored_although_the_span_that_queued_it_is_late_too():
    world, request = World(), rag()
    publish = span("publish", request[0])
    world.send(*request)
    world.run(SETTLE)
    world.send(publish, *job(publish))
    world.run(2 * SETTLE)
    assert world.scores() == [("answer", "answer:3"), ("job", "job:2")] and len(world.left) == 6


def test_a_job_does_not_settle_spans_whose_export_is_still_on_its_way():
    world, web = World(hold_seconds=0), span("web")
    world.send(*job(web), *job(web))
    world.wait(2 * SETTLE)
    while world.requests:
        world.answer(world.requests[0], passed=None)
    assert [mark for _, mark in world.marks()] == [SCORED] * 4


def test_jobs_whose_request_never_comes_are_each_scored():
    world, web = World(), span("web")
    world.send(*job(web, "first"), *job(web, "second"))
    world.run(2 * SETTLE)
    assert world.scores() == [("first", "first:2"), ("second", "second:2")]


def test_a_job_that_lost_spans_to_the_timeout_is_not_scored_without_them():
    world, request = World(), rag()
    entry, llm = job(request[0])
    world.send(*request)
    world.run(SETTLE)
    world.send(llm)
    world.run(TIMEOUT)
    world.start(world.new_table())
    world.send(entry, *job(request[0], "next"))
    world.run(2 * SETTLE)
    assert world.scores() == [("answer", "answer:3"), ("job", "skip"), ("next", "next:2")]


def test_a_job_is_scored_whole_after_a_kill_although_its_request_finished_with_a_copy_of_it():
    world, web = World(), span("web")
    for each in *job(web, "first")[::-1], *job(web, "second")[::-1]:
        world.send(each)
    world.wait(2 * SETTLE)
    world.send(web)
    world.wait(2 * SETTLE)
    world.answer(world.requests[-1])
    world.acknowledge(world.exports[-1])
    world.requests, world.exports = [], []
    world.start(world.new_table())
    world.run(2 * SETTLE)
    assert sorted(score for _, score in world.scores()) == ["first:2", "second:2", "web:5"]


def test_a_job_whose_result_has_left_is_not_scored_again_after_a_kill():
    world, web = World(hold_seconds=20), span("web")
    world.send(*job(web, "first"), *job(web, "second"))
    world.wait(20)
    held_up = world.exports.pop()
    world.run()
    assert held_up.items and len(world.scores()) == 2
    world.start(world.new_table())
    world.run(2 * SETTLE)
    assert sorted(score for _, score in world.scores()) == ["first:2", "second:2"]


def test_a_trace_with_several_jobs_is_one_turn():
    world, web = World(), span("web")
    world.session_rate = 1
    for spans in [*job(web), *job(web)], job(web):
        world.send(*spans)
        world.run(2 * SETTLE)
    assert (len(world.scores()), world.turns) == (3, 1)


def test_a_late_span_that_leaves_first_does_not_make_a_restart_take_its_trace_for_scored():
    world, (root, retriever, llm) = World(), rag()
    world.send(root, retriever)
    world.wait(SETTLE)
    world.send(llm)
    world.acknowledge(world.exports[0])
    world.requests = []
    world.start(world.new_table())
    world.run()
    assert world.scores() == [("answer", "answer:2")]


def test_a_finished_root_is_scored_with_the_spans_that_came_beside_its_unfinished_self():
    for seconds, has_end in (SETTLE, True), (TIMEOUT, False):
        world, (root, retriever, llm), early = World(), rag(), Span()
        early.CopyFrom(root)
        early.name, early.end_time_unix_nano = "early", root.start_time_unix_nano * has_end
        world.send(early, retriever)
        world.run(seconds)
        world.send(llm)
        world.run(2 * SETTLE)
        world.send(root)
        world.run(SETTLE)
        assert ("answer", "answer:3") in world.scores() and len(world.left) == 4


def test_an_error_that_comes_while_its_trace_is_scored_keeps_all_of_it():
    world, trace = World(keep_rate=0), rag()
    world.send(*trace)
    world.wait(SETTLE)
    world.send(span("send mail", trace[0], status={"code": "STATUS_CODE_ERROR"}))
    world.run()
    assert len(world.backend) == 4


def test_a_finished_trace_is_settled_while_an_open_one_in_its_record_is_not():
    world, whole, rootless = World(), rag(), rag()[1:]
    world.send(*whole, *rootless)
    world.run(20)
    assert [mark for _, mark in world.marks()] == [SETTLED] * 3 + [SENT] * 2
