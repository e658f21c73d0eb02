"""The file of results: what comes back, what is kept out, and what expires."""

import asyncio
import contextlib
import random
import sqlite3
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.corpus import ROOT
from tests.support.results import results_of, turn
from tests.support.spans import request, span, typed
from tracegrade.errors import ConfigError
from tracegrade.otlp.groups import split
from tracegrade.traces import Trace
from tracegrade.traces.files import read_traces
from tracegrade.traces.values import resource_attributes
from tracegrade_collector.results import Draw, Label, Root, Row, Score, Verdict
from tracegrade_collector.results.access import read_results, write_results
from tracegrade_collector.results.batch import batches_of
from tracegrade_collector.results.file import DAY, ResultFile
from tracegrade_collector.results.keeper import Keeper
from tracegrade_collector.results.table import Results
from tracegrade_collector.results.vocabulary import MIN_TRACES, Vocabulary
from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.telemetry.metrics import Metrics
from tracegrade_collector.workers.traits import traits_of


def row(number, verdict=Verdict.FAILED, attributes=None, **score):
    attributes = {"service.name": "shop"} | (attributes or {})
    return Row(number.to_bytes(16), time.time(), attributes, [Score("helpful", verdict, **score)])


def opened(**options):
    settings = Settings(**options)
    settings.data_dir.mkdir(exist_ok=True)
    return contextlib.closing(ResultFile(settings.data_dir / "results.db", settings))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.randoms(use_true_random=True), st.sampled_from([None, "a", "b"]), st.integers(0, 50))
def test_rows_come_back_whatever_their_batches_and_repeats(rng, service, since):
    rows = [
        Row(
            number.to_bytes(16),
            rng.randrange(100),
            {"service.name": rng.choice("ab")} | {key: rng.choice("xyzé") for key in rng.sample("klmn", 2)},
            [Score(name, Verdict(rng.randint(1, 5)), rate=0.5) for name in rng.sample("pqr", rng.randint(1, 3))],
        )
        for number in range(rng.randrange(1, 150))
    ]
    sent, vocabulary, batches = rows + rng.sample(rows, len(rows) // 5), Vocabulary(), []
    while sent:
        count = rng.randint(1, 40)
        batches, sent = batches + list(batches_of(sent[:count], vocabulary)), sent[count:]
    results = Results.of(batches, service, since)

    wanted = [each for each in rows if each.time >= since and service in (None, each.attributes["service.name"])]
    assert [results.trace_id(number) for number in range(len(results))] == [each.trace_id for each in wanted]
    for number, each in enumerate(wanted):
        found = results.attributes_of(number).items()
        shared = {pair for pair in each.attributes.items() if sum(pair in r.attributes.items() for r in wanted) >= 5}
        assert shared <= found <= each.attributes.items()
        verdicts = {
            name: scores.verdicts[number] for name, scores in results.scorers.items() if scores.verdicts[number]
        }
        assert verdicts == {score.name: score.verdict for score in each.scores}


@pytest.mark.parametrize("count", [255, 256, 700])
def test_each_row_keeps_its_own_text_however_many_a_column_has(count):
    services = [f"service-{number}" for number in range(count)]
    services += services[::-1] + services[:3]
    rows = [row(number, attributes={"service.name": name}) for number, name in enumerate(services)]
    vocabulary, parts = Vocabulary(), (rows[:count], rows[count:-3], rows[-3:])
    results = Results.of([batch for part in parts for batch in batches_of(part, vocabulary)])
    assert [results.attributes_of(number)["service.name"] for number in range(len(results))] == services


def test_traces_whose_ids_are_counters_are_never_taken_for_one():
    ids = [
        (trace.to_bytes(16, order), root)
        for order in ("big", "little")
        for trace in range(1, 200)
        for root in range(50)
    ]
    rows = [Row(trace_id, 0, {}, [], root.to_bytes(8, "little") if root else b"") for trace_id, root in ids]
    assert len(results_of(rows)) == len(rows)


def test_a_later_result_replaces_neither_a_sampled_one_nor_a_score_with_a_skip():
    first = [row(number, Verdict.PASSED) for number in range(3)]
    later = [row(0), row(1, sampled=False), row(2, Verdict.SKIPPED)]
    assert list(results_of(first + later).scorers["helpful"].verdicts) == [2, 1, 1]


def test_one_customer_among_hundreds_is_not_kept_however_many_traces_they_have():
    rng, vocabulary, batches = random.Random(0), Vocabulary(), []
    for start in range(0, 6000, 20):
        attributes = ({"who": f"u{rng.randrange(600)}", "topic": f"t{rng.randrange(40)}"} for _ in range(20))
        batches += batches_of([row(start + n, attributes=each) for n, each in enumerate(attributes)], vocabulary)
    results = Results.of(batches)
    assert "who" not in results.attributes and all(results.attributes["topic"].codes)


def test_each_of_a_hundred_tenants_is_kept_from_its_first_trace():
    vocabulary, batches = Vocabulary(), []
    for start in range(0, 3000, 50):
        batches += batches_of(
            [row(n, attributes={"tenant": f"t{n % 100}"}) for n in range(start, start + 50)], vocabulary
        )
    assert all(Results.of(batches).attributes["tenant"].codes)


def test_sealing_keeps_every_row_and_root_and_forgets_what_stayed_rare():
    rows = [row(n, attributes={"tier": "gold" if n < MIN_TRACES else f"rare-{n}"}) for n in range(300)]
    roots = [Root(each.trace_id, b"12345678", 1, 2, b"") for each in rows]
    vocabulary = Vocabulary()
    with opened() as file:
        for each, root in zip(rows, roots, strict=True):
            file.add(batches_of([each], vocabulary, roots=[root]), {})
        before = read_results(Settings())
        file.seal(oldest=time.time() + 1)
        [sealed] = file.last_rows()
        assert not sealed.block.rare_digests
        assert file.find([root.trace_id for root in roots]) == {root.trace_id: (root, []) for root in roots}
    after = read_results(Settings())
    assert (after.trace_ids, after.attributes) == (before.trace_ids, before.attributes)
    assert list(after.attributes["tier"].codes) == [1] * MIN_TRACES + [0] * (300 - MIN_TRACES)


def test_rationales_expire_before_rows_and_rows_before_long():
    with opened(judge_cache_days=1000, results_days=1000) as file:
        for number, days in enumerate([31, 8, 1]):
            labels = [Label(number.to_bytes(16), "thumbs", True, b"", b"", 0)]
            for batch in batches_of([row(number, rationale=f"{days} days old")], Vocabulary(), labels=labels):
                batch.time -= days * DAY
                file.add([batch], {})
            file.seal(oldest=time.time())
    with opened() as file:
        file.tidy()
        on_disk = b"".join(path.read_bytes() for path in Settings().data_dir.iterdir())
    results = read_results(Settings(judge_cache_days=1000))
    assert (len(results), len(results.labels), results.scorers["helpful"].rationales) == (2, 2, {1: "1 days old"})
    assert b"8 days old" not in on_disk


def test_the_cap_takes_the_oldest_and_no_flood_takes_another_kind():
    rng, vocabulary = random.Random(0), Vocabulary()
    with opened(results_mb=1) as file:
        for start in range(0, 40_000, 200):
            rows = [row(n, rationale="x" * 50) for n in range(start, start + 200)]
            for each in rows:  # as real ids, which do not compress
                each.root_id = rng.randbytes(8)
            file.add(batches_of(rows, vocabulary), {})
            file.tidy()
        kept = len(read_results(Settings()))
        for _ in range(100):
            roots = [Root(rng.randbytes(16), bytes(8), 0, 0, b"") for _ in range(300)]
            labels = [Label(rng.randbytes(16), "n" * 100, "v" * 80, bytes(8), bytes(8), 0) for _ in range(40)]
            file.add(batches_of([], vocabulary, roots=roots, labels=labels), {})
            file.tidy()
        assert file.size <= MIB
    results = read_results(Settings())
    assert 5000 < len(results) == kept < 40_000 and results.trace_id(kept - 1) == (39_999).to_bytes(16)


def test_a_damaged_batch_costs_only_its_rows_and_a_newer_format_is_refused():
    for number in range(3):
        write_results(Settings(), rows=[row(number)], draws=[Draw(str(number), 0, "shop", "helpful", [], [])])
    with contextlib.closing(sqlite3.connect(Settings().data_dir / "results.db", isolation_level=None)) as db:
        db.execute("UPDATE batches SET data = substr(data, 1, 20) WHERE id = 1")
        results = read_results(Settings())
        assert (len(results), len(results.draws)) == (2, 3)
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(ConfigError, match="format version 99"):
        read_results(Settings())


def test_roots_and_labels_are_found_at_once_and_after_a_restart():
    [(origin, _)] = split(request([{}], **{"service.version": "2", "user.email": "a@example.com"}).SerializeToString())
    trace_id, unknown = b"t" * 16, b"u" * 16
    entry, root = Root(trace_id, b"entry---", 1, 2, b"", True), Root(trace_id, b"root----", 1, 2, origin.resource)
    up, down = (Label(trace_id, "thumbs", value, b"me", b"", when) for value, when in [(True, 1.0), (False, 2.0)])

    Settings().data_dir.mkdir()

    async def run(roots=(), labels=()):
        keeper = Keeper(Settings(), Metrics())
        running = asyncio.create_task(keeper.run())
        keeper.note_roots(roots)
        for label in labels:
            keeper.note_label(label)
        found = await keeper.find([trace_id, unknown])
        running.cancel()
        await asyncio.wait([running])
        return found

    assert asyncio.run(run([entry], [up, up])) == {trace_id: (entry, [up]), unknown: (None, [])}
    found, labels = asyncio.run(run([root], [down, up]))[trace_id]
    assert (found.span_id, labels) == (root.span_id, [down])
    assert resource_attributes(found.resource) == {"service.name": "shop", "service.version": "2"}


def test_no_library_puts_its_content_among_the_traits():
    checked = 0
    for folder in sorted(path.parent for path in ROOT.glob("*/expected.json")):
        for trace in read_traces(folder):
            content = [trace.question, trace.answer, trace.user_id, trace.session_id]
            content += [document.page_content for document in trace.documents]
            texts = [text for text in content if text and len(text) > 3]
            checked += len(texts)
            assert not {key: value for key, value in traits_of(trace).items() if value in texts}, folder.name
    assert checked > 500


@pytest.mark.parametrize(
    ("key", "value", "is_kept"),
    [
        ("customer.tier", "Gold Plus", True),
        ("customer.size", "large", True),
        ("device", "mobile", True),
        ("document.type", "invoice", True),
        ("prompt.version", 3, True),
        ("tenant.id", "acme", True),
        ("queue.size", 3, False),
        ("customer.id", "c1", False),
        ("usr.id", "u1", False),
        ("user.external_id", "u1", False),
        ("distinct_id", "u1", False),
        ("mlflow.traceTag.guestId", "u1", False),
        ("profile", "fast", True),
        ("is_new_user", False, True),
        ("has_context", True, True),
        ("paying_user", "ann", False),
        ("user", 1, False),
        ("userName", "ann", False),
        ("created_by", "ann", False),
        ("app.note", "Where is it?", False),
    ],
)
def test_labels_are_traits_and_people_sentences_and_measurements_are_not(key, value, is_kept):
    trace = Trace(split(request(turn(attributes={key: value})).SerializeToString()))
    assert traits_of(trace) == ({key: str(value).lower() if isinstance(value, bool) else str(value)} if is_kept else {})


def test_tags_are_found_under_a_web_frameworks_root():
    root = span("POST /ask", None, {"http.route": "/ask"})
    handler = span("answer", root, typed("CHAIN", "Hi", "Hello") | {"mlflow.traceTag.team": "search"})
    trace = Trace(split(request([root, handler]).SerializeToString()))
    assert traits_of(trace) == {"http.route": "/ask", "tags.team": "search"}
