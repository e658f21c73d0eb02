"""Reads what earlier owners left of the partitions that this replica is given. It blocks."""

from collections.abc import Mapping

import msgspec
from confluent_kafka import Consumer, TopicPartition

from tracegrade.otlp.signals import Signal
from tracegrade.scoring.sampling import sample_point
from tracegrade_collector.assembler import CloseReason
from tracegrade_collector.ledger import ClosedRow
from tracegrade_collector.store.kafka.cluster import Cluster, checked, ends
from tracegrade_collector.store.kafka.records import Joiner, trace_id_in
from tracegrade_collector.store.kafka.state import FORMAT, Bookmark, Change, Legacy

_TIMEOUT = 5
_LOOK_BACK_RECORDS = 5000
_CHANGE = msgspec.msgpack.Decoder(Change)


def inherit(
    cluster: Cluster, consumer: Consumer, topics: Mapping[str, str], numbers: list[int], rate: float
) -> dict[int, Legacy]:
    """`topics` are by stream. `rate` is the share of traces that this replica assembles."""
    spans, state, streams = cluster.topics.spans, cluster.topics.state, {name: key for key, name in topics.items()}
    if max(numbers) >= cluster.partitions[spans]:
        cluster.refresh()
    asked = [TopicPartition(topic, n) for n in numbers for topic in streams if n < cluster.partitions[topic]]
    commits = [each for each in checked(consumer.committed(asked, _TIMEOUT)) if each.offset >= 0]
    bookmarks = {each.partition: Bookmark.decode(each.metadata) for each in commits if each.topic == spans}
    legacies = {
        number: Legacy(bookmarks.get(number) or Bookmark(format=FORMAT, state=end, horizon=0, rate=rate))
        for (_, number), end in ends(consumer, [(state, number) for number in numbers], _TIMEOUT).items()
    }
    for each in commits:
        legacies[each.partition].offsets[streams[each.topic]] = each.offset
    joiner = Joiner()
    if starts := {number: bookmark.state for number, bookmark in bookmarks.items() if bookmark}:
        for message in cluster.read(state, starts):
            if whole := joiner.add(message.key(), message.value(), message.offset() or 0, 0):
                legacy = legacies[message.partition() or 0]
                try:
                    legacy.learn(_CHANGE.decode(whole.value), whole.offset)
                except (ValueError, msgspec.DecodeError):  # a change only saves work, so the rest can do without it
                    legacy.undecodable += 1
    for number, legacy in legacies.items():
        if legacy.bookmark.rate < rate:
            _find_passed(cluster, number, legacy)
    return legacies


def _find_passed(cluster: Cluster, number: int, legacy: Legacy) -> None:
    """The old owner sampled less, and let the start of some traces go on. We must not score the rest of them."""
    known = legacy.known.get(Signal.TRACES)
    end = max(legacy.offsets[Signal.TRACES], known.end if known else 0)
    for message in cluster.read(cluster.topics.spans, {number: max(end - _LOOK_BACK_RECORDS, 0)}) if end else ():
        if (message.offset() or 0) >= end:
            break
        if (trace_id := trace_id_in(message.key())) and sample_point(trace_id) >= legacy.bookmark.rate:
            passed = ClosedRow(trace_id, b"", CloseReason.LATE, True, False, b"", 0)
            if legacy.finished.setdefault(trace_id, passed) is passed:
                legacy.passed.append(passed)
