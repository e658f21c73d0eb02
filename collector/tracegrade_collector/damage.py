"""What becomes of a record that is damaged, or that our own code fails on. It costs nothing but itself."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Iterator
from functools import partial

import msgspec
from google.protobuf.message import DecodeError
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tracegrade.otlp.groups import Origin, regroup
from tracegrade.otlp.signals import Signal
from tracegrade.otlp.validation import check
from tracegrade.traces import Trace
from tracegrade_collector.grading.plan import Plan
from tracegrade_collector.ledger import Ledger
from tracegrade_collector.processors.turns import append_turn, is_sampled, rootless_stand_in
from tracegrade_collector.sessions.gatherer import Sessions
from tracegrade_collector.settings import Settings
from tracegrade_collector.store import SCORED_SESSIONS, TRACE_LOGS, TURNS, Integrity, Journal, Record, lane_of
from tracegrade_collector.store.disk.quarantine import Quarantine
from tracegrade_collector.store.formats import DECODER, SCORED_DECODER, Loss, Turn
from tracegrade_collector.supervision import report, spawn
from tracegrade_collector.telemetry.logs import warn_rarely
from tracegrade_collector.telemetry.metrics import Metrics

_LENGTH = rb"([\x80-\xff]{0,4}[\x00-\x7f])"
# A span in its scope, as far as its trace id and the tag of its own id.
_SPAN = re.compile(rb"\x12" + _LENGTH + rb"(?=\x0a\x10(.{16})\x12\x08)", re.DOTALL)
# A `ResourceSpans`, as far as the content of its resource.
_RESOURCE = re.compile(rb"\x0a" + _LENGTH + rb"\x0a" + _LENGTH)
# The trace id of a log record, and the tag of its span id.
_LOG_TRACE_ID = re.compile(rb"\x4a\x10(.{16})\x52\x08", re.DOTALL)


class Damage:
    def __init__(
        self, settings: Settings, journal: Journal, ledger: Ledger, plan: Plan, sessions: Sessions, metrics: Metrics
    ) -> None:
        self._quarantine = Quarantine(settings.data_dir)
        self._store = "kafka" if settings.kafka_brokers else "journal"
        self._journal, self._ledger, self._plan, self._sessions, self._metrics = (
            journal,
            ledger,
            plan,
            sessions,
            metrics,
        )

    async def set_aside(self, record: Record, payload: bytes) -> None:
        """Keep a record's bytes apart, and go on without it."""
        self._metrics.damaged[self._store,] += 1
        if record.stream in tuple(Signal):
            self._metrics.discarded[record.stream, "damaged_record"] += 1
        name = f"{record.stream}-{record.partition}-{record.id}"
        try:
            place = f"It is set aside as {await asyncio.to_thread(self._quarantine.keep, name, payload)}"
        except OSError as error:
            place = f"It could not be set aside in {self._quarantine.folder} ({error.strerror})"
        message = "A record of %s in the journal is damaged. %s. The others are delivered."
        warn_rarely(("damaged record", record.stream), message, record.stream, place, every=1)
        if lane_of(record.stream) == TURNS:
            self._sessions.lose(record, Loss.DAMAGED)
        else:
            self.give_up_scores(record, payload, then=partial(self._ledger.settle, record))

    def give_up_scores(self, record: Record, payload: bytes, then: Callable[[], None] | None = None) -> None:
        """Neither the traces that have a part in this record nor their sessions may be scored."""

        async def tell_sessions(stand_ins: list[Turn]) -> None:
            await asyncio.gather(*[append_turn(self._journal, turn) for turn in stand_ins])
            if then:
                then()

        spawn(tell_sessions(self._note_partial(record, payload)))

    def _note_partial(self, record: Record, payload: bytes) -> list[Turn]:
        """Gives a stand-in for each trace that is seen to be a turn."""
        self._ledger.partial.add(record.owner_ids)
        if record.stream == TRACE_LOGS:
            self._ledger.partial.add(_LOG_TRACE_ID.findall(payload))
        if record.stream != Signal.TRACES:
            return []
        self._ledger.partial.add(trace_id for _, trace_id in _SPAN.findall(payload))
        try:
            turns = list(_stand_ins(payload)) if self._plan.session_rate else []
        except Exception as error:  # reading these very spans may be what failed
            report("records", error)
            return []
        return [turn for turn in turns if is_sampled(turn, self._plan)]


def is_intact(record: Record, payload: bytes) -> bool:
    """Whether its checksum, if it has one, holds, and it can be decoded."""
    if record.integrity is Integrity.DAMAGED:
        return False
    try:
        if lane_of(record.stream) == TURNS:
            (SCORED_DECODER if record.stream == SCORED_SESSIONS else DECODER).decode(payload)
            return True
        checked = check(Signal.LOGS if record.stream == TRACE_LOGS else Signal(record.stream), payload)
    except (ValueError, msgspec.DecodeError):
        return False
    return checked.count > 0 and not checked.rejected


def _stand_ins(payload: bytes) -> Iterator[Turn]:
    by_trace: dict[bytes, list[tuple[Origin, bytes]]] = {}
    for origin, trace_id, span in _readable_spans(payload):
        by_trace.setdefault(trace_id, []).append((origin, span))
    for trace_id, spans in by_trace.items():
        part = Trace.from_groups(regroup(spans))
        if part.session_id and part.is_genai:
            yield rootless_stand_in(trace_id, part, part.session_id, Loss.DAMAGED)


def _readable_spans(payload: bytes) -> Iterator[tuple[Origin, bytes, bytes]]:
    """The spans of a damaged request that still parse, each with its trace id. They may be wrong."""
    origin, origin_end = Origin(b"", b""), 0
    for found in _SPAN.finditer(payload):
        while origin_end < found.start() and (head := _RESOURCE.match(payload, origin_end)):
            origin = Origin(payload[head.end(1) : head.end() + _number(head[2])], b"")
            origin_end = head.end(1) + _number(head[1])
        span = payload[found.end() : found.end() + _number(found[1])]
        with contextlib.suppress(DecodeError):
            Span.FromString(span)
            yield origin, found[2], span


def _number(varint: bytes) -> int:
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(varint))
