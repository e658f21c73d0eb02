"""The parts without I/O, on any input."""

import itertools

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tracegrade.otlp.signals import Signal
from tracegrade_collector.settings import Settings
from tracegrade_collector.store import SCORED, SENT, SETTLED
from tracegrade_collector.store.formats import ClosedRow, CloseReason, Gap
from tracegrade_collector.store.kafka.clock import Clock
from tracegrade_collector.store.kafka.partition import BrokerStatus, JoinedRecord, Partition
from tracegrade_collector.store.kafka.records import Joiner, cut, partition_of
from tracegrade_collector.store.kafka.state import FORMAT, Bookmark, Change, HandoverState, PriorProgress

quick = settings(derandomize=True, deadline=None, max_examples=150)
SETTINGS = Settings.model_construct()


def test_keys_go_where_the_collector_puts_them():
    assert [partition_of(key, 12) for key in (b"0123456789abcdef" * 2, b"f" * 32)] == [7, 3]


@quick
@given(st.lists(st.binary(min_size=1, max_size=40), max_size=4), st.integers(1, 20), st.randoms())
def test_values_cut_by_several_writers_are_joined_again(values, limit, random):
    queues, joiner, joined = [cut(value, limit) for value in values], Joiner(), []
    for offset in range(sum(map(len, queues))):
        key, piece = random.choice([queue for queue in queues if queue]).pop(0)
        assert len(piece) <= limit
        if whole := joiner.add(key, piece, offset, 0):
            joined.append(whole.value)
    assert sorted(joined) == sorted(values)


@quick
@given(st.lists(st.floats(1, 1e4), min_size=2))
def test_no_gap_or_wrong_timestamp_moves_the_clock_far_or_back(stamps):
    clock = Clock(0, 0.5)
    times = [clock.record(stamp) for stamp in stamps]
    assert all(0 <= after - before <= 0.5 + 1e-9 for before, after in itertools.pairwise(times))
    assert times[-1] <= max(stamps) - stamps[0] + 1e-6


@quick
@given(
    st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=3), min_size=1, max_size=5),
    st.lists(st.none() | st.tuples(st.integers(0, 99), st.sampled_from([SENT, SCORED, SETTLED, SETTLED])), max_size=60),
)
def test_the_next_owner_knows_exactly_what_was_done(batches, steps):
    def fresh():
        return HandoverState(Bookmark(format=FORMAT, state=0, horizon=0))

    partition, items, topic = Partition(0, [Signal.TRACES], fresh(), SETTINGS, 0), [], []
    cursor = partition.spans
    for counts in batches:
        offsets = list(range(cursor.position, cursor.position + len(counts)))
        batch = JoinedRecord(offsets[0], "traces", 0, 0, b"", 0, cursor=cursor, stamp=0, offsets=offsets, counts=counts)
        batch.marks, cursor.position = bytearray(sum(counts)), offsets[-1] + 1
        cursor.add(batch)
        owners = [offset for offset, count in zip(offsets, counts, strict=True) for _ in range(count)]
        items += [(batch, index, offset) for index, offset in enumerate(owners)]
    for step in [*steps, None]:
        if step:
            batch, index, _ = items[step[0] % len(items)]
            batch.marks[index] |= step[1]
            cursor.update(batch)
        else:
            cursor.clock.quiet(1000)  # so that only unsettled records keep a change
            partition.checkpoint()
            if partition.unwritten:
                topic.append(msgspec.msgpack.encode(partition.unwritten[0][0]))
                partition.written(len(topic) - 1)

    state = fresh()
    for offset in range(partition.bookmark.state, len(topic)):
        state.learn(msgspec.msgpack.decode(topic[offset], type=Change), offset)
    known = state.prior.get("traces") or PriorProgress()
    known.seal()
    for offset in range(cursor.position):
        marks = bytes(batch.marks[index] for batch, index, owner in items if owner == offset)
        inherited = known.take(offset) if offset >= partition.committable["traces"] else None
        assert marks == (bytes([SETTLED]) * len(marks) if inherited is None else inherited or bytes(len(marks)))


def new_partition():
    return Partition(0, [Signal.TRACES], HandoverState(Bookmark(format=FORMAT, state=0, horizon=0)), SETTINGS, 0)


@pytest.mark.parametrize("stuck_for", [0, 20, 1000])
def test_a_relayed_trace_waits_for_the_other_partitions_and_is_skipped_if_one_stays_behind(stuck_for):
    partition, trace_id, start = new_partition(), bytes(16), 1000
    cursor = partition.spans
    partition.await_relays(JoinedRecord(0, "traces", 0, 0, b"", 0, cursor=cursor, stamp=start, relayed=[trace_id]))
    now = start
    while cursor.clock.now < SETTINGS.settle_seconds:  # when the trace closes
        now += 0.25
        cursor.observe(BrokerStatus(0, now, 0.25, 0, all_read=now - 1 if now > start + stuck_for else start))
        partition.check_relays()
    assert now - start > min(stuck_for, 30)
    assert (trace_id in partition.gaps) == (stuck_for == 1000)


def test_the_next_owner_hears_of_a_gap_for_as_long_as_its_trace_can_be_open():
    partition, trace_id, topic = new_partition(), bytes(16), []
    partition.note_gap([trace_id], Gap.DAMAGED)
    while partition.spans.clock.now < SETTINGS.max_trace_age_seconds:
        partition.closed.append(ClosedRow(b"another trace", b"", CloseReason.SETTLED, True, True, b"", 0))
        partition.checkpoint()
        topic.append(partition.unwritten[0][0])
        partition.written(len(topic) - 1)
        assert any(row.trace_id == trace_id for change in topic[partition.bookmark.state :] for row in change.gaps)
        partition.spans.clock.quiet(70)
    assert partition.bookmark.state > 0
