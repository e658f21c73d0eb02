"""Reads what earlier owners left of the partitions that this replica is given. It blocks."""

import copy
import time

import msgspec
from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, Consumer, TopicPartition

from tracegrade.otlp.signals import Signal
from tracegrade.scoring.sampling import sample_point
from tracegrade_collector.store import TURNS
from tracegrade_collector.store.formats import ClosedRow, CloseReason
from tracegrade_collector.store.kafka.cluster import Cluster, checked, offsets_at, stamp_of
from tracegrade_collector.store.kafka.records import Joiner, trace_id_in
from tracegrade_collector.store.kafka.state import FORMAT, Bookmark, Change, HandoverState, Unseen

_TIMEOUT = 5
_LOOK_BACK_RECORDS, _LEAST_LOOK_BACK = 60_000, 5000  # in all, and in each partition. The rebalance waits for it
_CHANGE = msgspec.msgpack.Decoder(Change)


def inherit(cluster: Cluster, consumer: Consumer, numbers: list[int], rate: float) -> dict[int, HandoverState]:
    """`rate` is the share of traces that this replica assembles."""
    spans, state = cluster.topics.spans, cluster.topics.state
    streams = {topic: stream for stream, topic in cluster.topics.by_stream.items()}
    if max(numbers) >= cluster.partitions[spans]:
        cluster.refresh()
    consumer.list_topics(state, _TIMEOUT)  # or it would not notice added partitions: it does not subscribe to this one
    places = [(topic, number) for number in numbers for topic in streams if number < cluster.partitions[topic]]
    asked = [TopicPartition(*place) for place in places]
    commits = [each for each in checked(consumer.committed(asked, _TIMEOUT)) if each.offset >= 0]
    bookmarks = {each.partition: Bookmark.decode(each.metadata) for each in commits if each.topic == spans}
    states = {
        number: HandoverState(bookmarks.get(number) or Bookmark(format=FORMAT, state=end, horizon=0, rate=rate))
        for (_, number), end in offsets_at(OFFSET_END, consumer, [(state, n) for n in numbers], _TIMEOUT).items()
    }
    for each in commits:
        states[each.partition].offsets[streams[each.topic]] = each.offset
    joiner = Joiner()
    if starts := {number: bookmark.state for number, bookmark in bookmarks.items() if bookmark}:
        for message in cluster.read(state, starts):
            if whole := joiner.add(message.key(), message.value(), message.offset() or 0, 0):
                handed = states[message.partition() or 0]
                try:
                    handed.learn(_CHANGE.decode(whole.value), whole.offset)
                except (ValueError, msgspec.DecodeError):  # a change only saves work, so the rest can do without it
                    handed.undecodable += 1
    for (topic, number), first in offsets_at(OFFSET_BEGINNING, consumer, places, _TIMEOUT).items():
        handed, stream = states[number], streams[topic]
        if stream == Signal.TRACES and rate and bookmarks.get(number):
            start = max(handed.end - max(_LOOK_BACK_RECORDS // len(numbers), _LEAST_LOOK_BACK), 0)
            if handed.bookmark.rate >= rate:  # so only ordinary spans are wanted
                since = int(1000 * _ordinary_since(cluster, handed))
                recent = offsets_at(since, consumer, [(topic, number)], _TIMEOUT)[topic, number]
                start = max(start, min(recent, handed.offsets[stream])) if recent >= 0 else handed.end
            _look_back(cluster, number, handed, rate, start)
        if stream in (Signal.TRACES, TURNS) and first > handed.offsets.get(stream, 0):  # deleted before their time
            oldest = next(cluster.read(topic, {number: first}), None)
            handed.unseen[stream] = Unseen(stamp_of(oldest) if oldest else time.time())
    return states


def _look_back(cluster: Cluster, number: int, handed: HandoverState, rate: float, start: int) -> None:
    """Find the starts of traces that have left: ordinary spans, and those that an owner who sampled less let pass."""
    old_rate, committed, since = handed.bookmark.rate, handed.offsets[Signal.TRACES], _ordinary_since(cluster, handed)
    prior = copy.deepcopy(handed.prior[Signal.TRACES])  # asking it uses it up
    prior.seal()
    closed = {row.trace_id for row in handed.closed}
    # After an unsettled span, a settled one may be its repeat, which was discarded and has not left.
    unsettled: set[bytes] = set()
    for message in cluster.read(cluster.topics.spans, {number: start}) if start < handed.end else ():
        if start and old_rate < rate:
            handed.unseen.setdefault(Signal.TRACES, Unseen(stamp_of(message), old_rate))
        if (offset := message.offset() or 0) >= handed.end:
            break
        if (trace_id := trace_id_in(message.key())) is None or trace_id in closed or trace_id in unsettled:
            continue
        if old_rate < rate and sample_point(trace_id) >= old_rate:
            closed.add(trace_id)
            handed.passed.append(ClosedRow(trace_id, b"", CloseReason.LATE, True, False, b"", 0))
        elif start > committed or (offset >= committed and prior.take(offset) is not None):
            unsettled.add(trace_id)
        elif stamp_of(message) >= since and sample_point(trace_id) < rate and cluster.partition_of(trace_id) == number:
            handed.ordinary.append(message)


def _ordinary_since(cluster: Cluster, handed: HandoverState) -> float:
    return max((handed.bookmark.read or time.time()) - cluster.ordinary_seconds, 0)
