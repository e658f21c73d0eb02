"""Reads what earlier owners left of the partitions that this replica is given. It blocks."""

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
        if stream == Signal.TRACES and handed.bookmark.rate < rate:
            _find_passed(cluster, number, handed, max(_LOOK_BACK_RECORDS // len(numbers), _LEAST_LOOK_BACK))
        if stream in (Signal.TRACES, TURNS) and first > handed.offsets.get(stream, 0):  # deleted before their time
            oldest = next(cluster.read(topic, {number: first}), None)
            handed.unseen[stream] = Unseen(stamp_of(oldest) if oldest else time.time())
    return states


def _find_passed(cluster: Cluster, number: int, handed: HandoverState, look_back: int) -> None:
    """The old owner sampled less, and let the start of some traces go on. We must not score the rest of them."""
    prior = handed.prior.get(Signal.TRACES)
    end = max(handed.offsets[Signal.TRACES], prior.end if prior else 0)
    seen = {row.trace_id for row in handed.closed}
    for message in cluster.read(cluster.topics.spans, {number: max(end - look_back, 0)}) if end else ():
        if end > look_back:
            handed.unseen.setdefault(Signal.TRACES, Unseen(stamp_of(message), handed.bookmark.rate))
        if (message.offset() or 0) >= end:
            break
        trace_id = trace_id_in(message.key())
        if trace_id and trace_id not in seen and sample_point(trace_id) >= handed.bookmark.rate:
            seen.add(trace_id)
            handed.passed.append(ClosedRow(trace_id, b"", CloseReason.LATE, True, False, b"", 0))
