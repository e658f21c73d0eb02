"""Reads one trace from the topic of spans again, when its copy is on the disk of its partition's earlier owner."""

import asyncio
import contextlib
import math
from typing import Any

from confluent_kafka import KafkaException

from tracegrade.otlp.groups import Packed, split
from tracegrade.otlp.signals import Signal
from tracegrade_collector.settings import Settings
from tracegrade_collector.store.formats import MAX_BYTES
from tracegrade_collector.store.kafka.cluster import Cluster, offsets_at, stamp_of
from tracegrade_collector.store.kafka.reader import Reader
from tracegrade_collector.store.kafka.records import GAP, HEADER, key_of, label_of

_SKEW_SECONDS = 30  # by which an app's clock may be ahead of the brokers'
_TIMEOUT = 5


async def reread(
    cluster: Cluster, reader: Reader, settings: Settings, trace_id: bytes, root_id: bytes, start: float, end: float
) -> Packed | None:
    """The trace whose root ran between these times. None unless it is whole, as far as can be told."""
    try:
        messages = await asyncio.to_thread(_messages_of, cluster, settings, trace_id, root_id, start, end)
    except KafkaException:
        return None
    logs = [message.value() for message in messages if _stream_of(message) == Signal.LOGS]
    return (split(await reader.spans_in(messages)), split(b"".join(logs))) if messages else None


def _messages_of(
    cluster: Cluster, settings: Settings, trace_id: bytes, root_id: bytes, start: float, end: float
) -> list[Any]:
    place = topic, number = cluster.topics.spans, cluster.partition_of(trace_id)
    with contextlib.closing(cluster.consumer()) as consumer:
        first = offsets_at(max(int(1000 * (start - _SKEW_SECONDS)), 0), consumer, [place], _TIMEOUT)[place]
    key, messages, size = key_of(trace_id), [], 0
    root_stamp, until = -math.inf, end + _SKEW_SECONDS + settings.trace_timeout_seconds
    # In JSON, which other writers may use, an id is in hex.
    root_marks = b"\x12\x08" + root_id, b'"spanId":"%s"' % root_id.hex().encode()
    for message in cluster.read(topic, {number: first}) if first >= 0 else ():
        if (stamp := stamp_of(message)) > until:
            break
        if message.key() == key:
            value = message.value() or b""
            if (size := size + len(value)) > MAX_BYTES or _stream_of(message).startswith(GAP):
                return []
            messages.append(message)
            if root_stamp < 0 and any(mark in value for mark in root_marks):
                root_stamp = stamp
            if root_stamp > 0:  # as the table closes it
                until = stamp + 2 * settings.settle_seconds
    # If the app's clock is further ahead, the first spans may lie before where we began.
    return messages if root_stamp >= end - _SKEW_SECONDS else []


def _stream_of(message: Any) -> str:
    label = label_of(dict(message.headers() or ()).get(HEADER))
    return label.stream if label else Signal.TRACES
