"""Turns Kafka records into the journal's. Those that others wrote are checked here, as a receiver would."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from operator import or_
from typing import Any

from confluent_kafka import KafkaError
from google.protobuf.message import DecodeError

from tracegrade.otlp.groups import count_items
from tracegrade.otlp.signals import Signal
from tracegrade.otlp.validation import BadRequest, Checked, TooDense, check, trace_ids_of
from tracegrade.traces.logs import may_hold_genai_log
from tracegrade_collector.offload import Offloaded
from tracegrade_collector.store import SCORED, SCORED_SESSIONS, SCORES, TRACE_LOGS, TURNS, Integrity
from tracegrade_collector.store.formats import Gap
from tracegrade_collector.store.kafka.cluster import Cluster, Place, stamp_of
from tracegrade_collector.store.kafka.partition import Cursor, JoinedRecord
from tracegrade_collector.store.kafka.records import GAP, HEADER, RELAYED, Label, key_of, label_of, trace_id_in
from tracegrade_collector.store.kafka.state import Unseen
from tracegrade_collector.supervision import report
from tracegrade_collector.telemetry.logs import warn_rarely
from tracegrade_collector.telemetry.metrics import Metrics

# Records that are this close count as one arrival. It spreads the pipeline's cost for a record over many traces.
_JOIN_SECONDS, _JOIN_BYTES = 0.05, 2**20
_RECORD_BYTES = 500
_TRANSACTION_MARKERS = 16
_MEAN_OVER_RECORDS = 10_000
_SIGNALS = {signal.value: signal for signal in Signal} | {RELAYED: Signal.TRACES}
_GAPS = {GAP + gap: gap for gap in Gap}

Redacted = dict[tuple[str, int, int], Checked]  # by topic, partition and offset


@dataclass(slots=True)
class _Growing:
    """A record to which messages are still being added."""

    record: JoinedRecord
    messages: list[Any] = field(default_factory=list)
    values: list[bytes] = field(default_factory=list)
    marks: list[bytes] = field(default_factory=list)


class Reader:
    """Checks and redacts what was fetched, and joins it into records for the pipeline."""

    def __init__(self, cluster: Cluster, metrics: Metrics, redact: Offloaded | None, redaction: str) -> None:
        self._cluster, self._metrics, self._redact, self._redaction = cluster, metrics, redact, redaction
        self.mean_record_bytes = 0.0  # of recent records on the topic of spans
        self.gaps: defaultdict[Gap, list[bytes]] = defaultdict(list)  # the traces found to lack a part
        topics = cluster.topics
        self._signal_of = {topics.spans: Signal.TRACES, topics.logs: Signal.LOGS, topics.metrics: Signal.METRICS}

    async def redact(self, messages: Iterable[Any]) -> Redacted:
        """For `take`: the records that have not been through our redaction. Those that are invalid are left out."""
        redacted: Redacted = {}
        if not self._redact:
            return redacted
        for message in list(messages):
            if message.error() is not None or not len(message) or not (signal := self._signal_of.get(message.topic())):
                continue
            if (label := _label(message)) and label.stream in _SIGNALS:
                if label.redaction == self._redaction:
                    continue
                signal = _SIGNALS[label.stream]
            try:
                checked = _validated(signal, message.value() or b"")
                checked.payload = await self._redact(signal, checked.payload)
            except (BadRequest, TooDense):
                continue
            except Exception as error:
                report("records", error)
                self._skip(message, "redacting it failed")
                checked = Checked()
            redacted[_place(message)] = checked
        return redacted

    async def spans_in(self, messages: list[Any]) -> bytes:
        """One request with the valid spans of messages that were dealt with before, redacted."""
        redacted, requests = await self.redact(messages), []
        for message in messages:
            label = _label(message)
            if label is None or _SIGNALS.get(label.stream) is Signal.TRACES:
                with contextlib.suppress(BadRequest, TooDense):
                    checked = redacted.get(_place(message)) or _validated(Signal.TRACES, message.value() or b"")
                    requests.append(checked.payload)
        return b"".join(requests)

    def take(
        self, messages: Iterable[Any], cursors: Mapping[Place, Cursor], redacted: Redacted
    ) -> tuple[list[JoinedRecord], ...]:
        """Records for the pipeline, and records to write again because their traces belong on other partitions."""
        growing: list[_Growing] = []
        last: dict[Cursor, _Growing] = {}
        ready: list[JoinedRecord] = []
        misplaced: list[JoinedRecord] = []
        now = time.time()
        for message in messages:
            cursor, offset = cursors.get((message.topic(), message.partition())), message.offset()
            if (fault := message.error()) is not None:
                self._fault(fault, cursor, offset)
                continue
            if cursor is None:
                continue
            stamp = stamp_of(message)
            if not 0 < stamp < now:  # a writer with a wrong clock must not stop ours
                stamp = now
            if offset > cursor.position + _TRANSACTION_MARKERS and cursor.position:
                text = "Offsets %d to %d of %s, partition %d, were deleted unread, or aborted. Check its retention.ms."
                warn_rarely("gap", text, cursor.position, offset - 1, message.topic(), cursor.number)
                cursor.unseen = Unseen(stamp)
            cursor.position = offset + 1
            label, value = _label(message), message.value() or b""
            if cursor.stream == TURNS:
                if not (label and label.stream in (TURNS, SCORED_SESSIONS)):
                    self._skip(message, "it is not a turn")
                elif whole := cursor.joiner.add(message.key(), value, offset, stamp):
                    ready.append(record := _open_record(cursor, label.stream, whole.offset, stamp, whole.value))
                    record.integrity = Integrity.UNCHECKED
                continue
            if cursor.stream == SCORES:
                if not (label and label.stream == SCORES):
                    self._skip(message, "it holds no scores")
                elif (whole := cursor.joiner.add(message.key(), value, offset, stamp)) and (
                    cursor.prior.take(whole.offset) is not None
                ):
                    ready.append(record := _open_record(cursor, SCORES, whole.offset, stamp, whole.value))
                    record.offsets.append(whole.offset)
                continue
            if label and not label.items and label.stream in _GAPS and (trace_id := trace_id_in(message.key())):
                self.gaps[_GAPS[label.stream]].append(trace_id)
                continue
            known = cursor.prior.take(offset) if offset < cursor.prior.end else b""
            if known is None:
                cursor.clock.through = max(cursor.clock.through, stamp)
                continue

            try:
                if label and (signal := _SIGNALS.get(label.stream)) and 0 < label.items <= len(value):
                    count, preset = label.items, 0
                    if self._redact and label.redaction != self._redaction:
                        if not (checked := self._check(signal, value, message, redacted)):
                            continue
                        value, count = checked.payload, checked.count
                elif checked := self._check(signal := _SIGNALS[cursor.stream], value, message, redacted):
                    value, count = checked.payload, checked.count
                    self._metrics.accepted[signal,] += count
                    if (route := self._route(signal, checked, message)) is None:
                        misplaced.append(record := _open_record(cursor, signal, offset, stamp, value))
                        record.offsets.append(offset)
                        last.pop(cursor, None)
                        continue
                    preset = route
                else:
                    continue
            except Exception as error:
                report("records", error)
                self._skip(message, "reading it failed")
                continue
            # A log record is forwarded from its own topic. The copy beside its trace is only for scorers.
            stream = TRACE_LOGS if signal is Signal.LOGS and cursor.stream == Signal.TRACES else signal
            marks = bytes([preset]) * count if preset else b""
            if len(known) == count:
                marks = bytes(map(or_, known, marks)) if marks else known

            group = last.get(cursor)
            if (
                group is None
                or (record := group.record).stream != stream
                or stamp - record.stamp > _JOIN_SECONDS
                or record.size > _JOIN_BYTES
            ):
                group = last[cursor] = _Growing(record := _open_record(cursor, stream, offset, stamp, b""))
                growing.append(group)
                ready.append(record)
            group.messages.append(message)
            group.values.append(value)
            group.marks.append(marks)
            record.offsets.append(offset)
            record.counts.append(count)
            record.size += len(value)
            if label and label.stream == RELAYED and (trace_id := trace_id_in(message.key())):
                record.relayed.append(trace_id)
                cursor.clock.pause()  # later records of this read must not close it
        for group in growing:
            if not self._seal(group):
                ready.remove(group.record)
        self._note_sizes([record for record in ready if record.cursor.stream == Signal.TRACES])
        return ready, misplaced

    def _seal(self, group: _Growing) -> bool:
        """Join the messages, without those that do not hold what their label says. False if none do."""
        record = group.record
        if not _fill(record, b"".join(group.values), sum(record.counts)):
            for position, value in enumerate(group.values):
                if not _fill(record, value, record.counts[position]):
                    self._skip(group.messages[position], "it does not hold what its header says")
                    group.values[position] = group.marks[position] = b""
                    record.counts[position] = 0
            _fill(record, b"".join(group.values), sum(record.counts))
        if any(group.marks) or not record.payload:
            parts = [marks or bytes(count) for marks, count in zip(group.marks, record.counts, strict=True)]
            record.marks = bytearray().join(parts)
        if not record.payload:
            record.cursor.update(record)
        return bool(record.payload)

    def _skip(self, message: Any, cause: object) -> None:
        """The record stays in its topic, where the log says that it is."""
        self._metrics.damaged["kafka",] += 1
        if signal := self._signal_of.get(message.topic()):
            self._metrics.discarded[signal, "undecodable_record"] += 1
        text = "Skipped offset %d of %s, partition %d: %s."
        warn_rarely(
            ("undecodable", message.topic()), text, message.offset(), message.topic(), message.partition(), cause
        )
        if signal is Signal.TRACES and (trace_id := trace_id_in(message.key())):
            self.gaps[Gap.DAMAGED].append(trace_id)

    def _note_sizes(self, records: list[JoinedRecord]) -> None:
        if count := sum(len(record.offsets) for record in records):
            mean = sum(record.size for record in records) / count
            weight = count / (count + _MEAN_OVER_RECORDS) if self.mean_record_bytes else 1
            self.mean_record_bytes += weight * (mean - self.mean_record_bytes)

    def _fault(self, error: KafkaError, cursor: Cursor | None, offset: int) -> None:
        if error.code() != KafkaError._PARTITION_EOF:
            warn_rarely(("kafka", error.code()), "Cannot read from Kafka: %s", error.str())
        elif cursor:
            # The last offsets may be a transaction's markers, or deleted.
            cursor.position = max(cursor.position, offset)

    def _check(self, signal: Signal, value: bytes, message: Any, redacted: Redacted) -> Checked | None:
        try:
            checked = redacted.get(_place(message)) or _validated(signal, value)
        except (BadRequest, TooDense) as error:
            self._skip(message, f"{error}. Write it with the encoding otlp_proto")
            return None
        if checked.rejected:
            self._metrics.rejected[signal,] += checked.rejected
            text = "Left %d invalid items out of a record of %s: %s."
            warn_rarely("rejected", text, checked.rejected, message.topic(), "; ".join(sorted(checked.causes)))
        return checked if checked.count else None

    def _route(self, signal: Signal, checked: Checked, message: Any) -> int | None:
        """The marks that another writer's record starts with, or None if it must be written again."""
        cluster = self._cluster
        movable = len(checked.payload) <= cluster.max_value
        if signal is not Signal.TRACES:
            return None if signal is Signal.LOGS and movable and may_hold_genai_log(checked.payload) else 0
        trace_id, *others = set(checked.trace_ids or ())
        key, given = key_of(trace_id), message.key() or b""
        if others or not (given.lower() == key or given == trace_id):
            self._metrics.kafka_unkeyed_spans[()] += checked.count
            text = (
                "Records of %s are not keyed by trace id, so their spans are forwarded unscored. Set "
                "`partition_traces_by_id: true` in the Collector's Kafka exporter."
            )
            warn_rarely("unkeyed", text, message.topic(), every=300)
            self.gaps[Gap.UNKEYED] += trace_id, *others
            return SCORED
        if cluster.partition_of(trace_id) == message.partition():
            return 0
        text = (
            "A writer of %s uses another partitioner than the Collector's default (FNV-1a), so its records are "
            "written again where the rest of each trace is. Remove `record_partitioner` from a Collector's Kafka "
            "exporter, or set `partitioner=fnv1a_random` in a librdkafka client."
        )
        warn_rarely("misplaced", text, message.topic(), every=math.inf)
        if movable:
            return None
        self.gaps[Gap.UNKEYED].append(trace_id)
        return SCORED


def _label(message: Any) -> Label | None:
    headers = message.headers()
    return label_of(headers[0][1]) if headers and headers[0][0] == HEADER else None


def _place(message: Any) -> tuple[str, int, int]:
    return message.topic(), message.partition(), message.offset()


def _validated(signal: Signal, value: bytes) -> Checked:
    return check(signal, value, is_json=value.startswith(b"{"))


def _open_record(cursor: Cursor, stream: str, offset: int, stamp: float, payload: bytes) -> JoinedRecord:
    arrival, size = cursor.clock.record(stamp), len(payload) + _RECORD_BYTES
    record = JoinedRecord(offset, stream, cursor.number, arrival, payload, size, cursor=cursor, stamp=stamp)
    cursor.add(record)
    return record


def _fill(record: JoinedRecord, payload: bytes, count: int) -> bool:
    """Give the record this payload, and say whether it has that many items. The router needs the trace ids anyway."""
    record.payload = payload
    try:
        if record.stream != Signal.TRACES:
            return count_items(payload) == count
        record.trace_ids = trace_ids_of(payload)
    except DecodeError:
        return False
    record.owners = b"".join(set(record.trace_ids))
    return len(record.trace_ids) == count
