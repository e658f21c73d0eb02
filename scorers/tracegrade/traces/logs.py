"""GenAI log records, which carry the messages of a span that has none of its own."""

from collections.abc import Iterable
from typing import Any

from google.protobuf.message import DecodeError

from tracegrade import keys
from tracegrade.otlp.groups import Group
from tracegrade.traces.dialects import declared
from tracegrade.traces.lazy import lazy
from tracegrade.traces.values import decode, decode_pairs
from tracegrade.traces.views_pb2 import LogView


class LogRecord:
    """One log record, read from its encoded bytes only as far as it is asked."""

    def __init__(self, raw: bytes) -> None:
        self.raw = raw
        self.view = LogView.FromString(raw)

    @lazy
    def name(self) -> str:
        # Before log records had a field for it, the event's name was an attribute.
        return self.view.event_name.decode(errors="replace") or str(self.attributes.get("event.name", ""))

    @lazy
    def body(self) -> Any:
        return decode(self.view.body)

    @lazy
    def attributes(self) -> dict[str, Any]:
        return decode_pairs(self.view.attributes)

    def __reduce__(self) -> tuple[Any, ...]:
        return LogRecord, (self.raw,)


def is_genai_log(record: bytes) -> bool:
    """Whether an encoded log record can hold messages of a model call, and so belongs with its trace."""
    return _genai_record(record) is not None


def may_hold_genai_log(encoded: bytes) -> bool:
    """A quick look at a record or a whole request, which is False only if it has no GenAI record."""
    return b"gen_ai." in encoded or any(name.encode() in encoded for name in declared("log_names"))


def _genai_record(raw: bytes) -> LogRecord | None:
    if not may_hold_genai_log(raw):
        return None
    try:
        log = LogRecord(raw)
    except DecodeError:
        return None
    names = declared("log_names")
    if log.name in names or log.body in names:
        return log
    if log.name.startswith("gen_ai."):
        return None if log.name == keys.EVENT else log
    return log if "gen_ai.input.messages" in log.attributes or "gen_ai.output.messages" in log.attributes else None


def read_logs(groups: Iterable[Group]) -> list[LogRecord]:
    """The GenAI records among these, oldest first. One that was sent twice counts once."""
    # A coarse clock gives the messages of one call the same time, and then only their position tells their order.
    positions: dict[bytes, int] = {}
    for _, records in groups:
        for position, raw in enumerate(dict.fromkeys(records)):
            positions[raw] = max(position, positions.get(raw, 0))
    logs = [log for raw in positions if (log := _genai_record(raw))]
    return sorted(logs, key=lambda log: (log.view.time or log.view.observed_time, positions[log.raw], log.raw))
