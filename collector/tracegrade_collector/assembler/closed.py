"""Remembers closed traces, so that a re-sent span counts once and a late one follows its trace's decisions."""

from collections import deque
from collections.abc import Iterable, Sequence

import msgspec

from tracegrade_collector.assembler.trace import CloseReason, Item, LiveTrace

_ENTRY_BYTES, _ID_BYTES = 280, 80


class Closed(msgspec.Struct, gc=False, eq=False):
    reason: CloseReason
    span_ids: bytes | set[bytes]  # joined, until a late span makes a set worth its memory
    keep: bool | None = None
    genai: bool = False  # of a trace given up on: its root, if it comes later, is told why
    root_id: bytes = b""  # the span that has its results, where that may not be the true root
    copy: int = 0  # of a trace scored under an entry span: where its copy is stored
    live: LiveTrace | None = None  # until the trace has finished
    followers: list[LiveTrace] | None = None  # late spans that wait for `keep`
    weight: int = 0
    renewed: bool = False  # more has come since it was queued to expire
    session_id: str | None = None  # of a trace given up on: its parts leave one by one, and only one may name it

    def sift(self, items: Iterable[Item]) -> tuple[list[Item], list[Item]]:
        """The new spans, and the repeats."""
        known = self.span_ids if isinstance(self.span_ids, set) else _as_set(self.span_ids)
        if len(known) > 100:
            self.span_ids = known
        new: list[Item] = []
        repeats: list[Item] = []
        for item in items:
            (repeats if item.span_id in known else new).append(item)
        return new, repeats


class ClosedTraces(dict[bytes, Closed]):
    def __init__(self, seconds: float, max_bytes: float) -> None:
        super().__init__()
        self._seconds, self._max_bytes = seconds, max_bytes
        self._weight = 0
        self._recent: list[bytes] = []
        self._by_age: deque[tuple[float, list[bytes]]] = deque()

    def remember(self, trace_id: bytes, closed: Closed) -> None:
        if (earlier := self.get(trace_id)) is None:
            self._recent.append(trace_id)
        else:
            self._weight -= earlier.weight
            closed.renewed = True
        closed.weight = _ENTRY_BYTES + len(closed.span_ids)
        self._weight += closed.weight
        self[trace_id] = closed

    def extend(self, trace_id: bytes, span_ids: Sequence[bytes]) -> None:
        if (closed := self.get(trace_id)) is not None:
            if isinstance(closed.span_ids, set):
                closed.span_ids.update(span_ids)
            else:
                closed.span_ids += b"".join(span_ids)
            closed.renewed = True
            closed.weight += _ID_BYTES * len(span_ids)
            self._weight += _ID_BYTES * len(span_ids)

    def forget(self, trace_id: bytes) -> None:
        if (closed := self.pop(trace_id, None)) is not None:
            self._weight -= closed.weight

    def expire(self, now: float, *, by_age: bool = True) -> None:
        """Forget what is older than the time limit, and the oldest of the rest while over the memory limit."""
        if self._recent:
            self._by_age.append((now, self._recent))
            self._recent = []
        while self._by_age and (
            self._weight > self._max_bytes or (by_age and self._by_age[0][0] + self._seconds < now)
        ):
            for trace_id in self._by_age.popleft()[1]:
                closed = self.get(trace_id)
                if closed is not None and (closed.live or (closed.renewed and self._weight < 2 * self._max_bytes)):
                    closed.renewed = False
                    self._recent.append(trace_id)
                else:
                    self.forget(trace_id)


class PassedTraces:
    """The ids of recent traces that went on unscored. A scorer that starts must not be given the rest of one."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._new: set[bytes] = set()
        self._old: set[bytes] = set()

    def unseen(self, trace_ids: set[bytes]) -> set[bytes]:
        return trace_ids - self._new - self._old

    def add(self, trace_ids: set[bytes]) -> None:
        self._new |= trace_ids
        if len(self._new) > self._capacity:
            self._old, self._new = self._new, set()


def _as_set(joined: bytes) -> set[bytes]:
    return {joined[start : start + 8] for start in range(0, len(joined), 8)}
