"""Remembers closed traces, so that a re-sent span counts once and a late one follows its trace's decisions."""

from collections import deque

import msgspec

from tracegrade_collector.store.formats import CloseReason

# In memory: an entry, an empty set, and a span's id and digest in that set.
_ENTRY_BYTES, _SET_BYTES, _BYTES_IN_SET = 450, 220, 190


class Closed(msgspec.Struct, gc=False, eq=False):
    """What is remembered of a trace. It is stored as a `ClosedRow`."""

    reason: CloseReason  # ENTRY_SPAN for any trace that has a copy, because its final root or a parent may still come
    keep: bool | None = None
    genai: bool = False  # it is known to have a GenAI span
    root_id: bytes = b""  # of a trace given up on: the span that has been told why
    copy: int = 0  # where that copy is stored
    session_id: str | None = None  # of a trace given up on: its parts leave one by one, and only one may name it
    span_ids: bytes = b""  # 8 bytes for each span, joined
    digests: bytes = b""  # 4 bytes for each span, joined
    index: set[bytes] | None = None  # takes the place of both once a late span has come
    has_digests: bool = True  # the first release stored none
    renewed: bool = False  # more has come since it was queued to expire
    weight: int = _ENTRY_BYTES


class ClosedTraces(dict[bytes, Closed]):
    """Closed traces by id, within a limit of time and one of memory."""

    def __init__(self, seconds: float, max_bytes: float) -> None:
        super().__init__()
        self._seconds, self._max_bytes = seconds, max_bytes
        self._weight = 0
        self._recent: list[bytes] = []
        self._by_age: deque[tuple[float, list[bytes]]] = deque()

    def remember(self, trace_id: bytes, closed: Closed) -> Closed:
        """If it takes the place of an earlier memory, it knows that one's spans too."""
        if (earlier := self.get(trace_id)) is None:
            self._recent.append(trace_id)
            self._weight += closed.weight
        else:
            closed.index, closed.has_digests = self.index_of(trace_id), earlier.has_digests
            closed.weight, closed.renewed = earlier.weight, True
            closed.genai = earlier.genai
        self[trace_id] = closed
        return closed

    def extend(self, trace_id: bytes, span_ids: bytes, digests: bytes) -> None:
        if (closed := self.get(trace_id)) is None:
            return
        if closed.index is None:
            closed.span_ids += span_ids
            closed.digests += digests
            added = len(span_ids) + len(digests)
        else:
            closed.index.update(_cut(span_ids, 8), _cut(digests, 4))
            closed.renewed = True
            added = _BYTES_IN_SET * len(span_ids) // 8
        closed.weight += added
        self._weight += added

    def index_of(self, trace_id: bytes) -> set[bytes]:
        """The ids and the digests of a trace's spans, in one set."""
        if (closed := self.get(trace_id)) is None:
            return set()
        if closed.index is None:
            closed.index = set()
            closed.weight += _SET_BYTES
            self._weight += _SET_BYTES
            self.extend(trace_id, closed.span_ids, closed.digests)
        return closed.index

    def forget(self, trace_id: bytes) -> None:
        if (closed := self.pop(trace_id, None)) is not None:
            self._weight -= closed.weight

    def expire(self, now: float, unfinished: set[bytes], *, by_age: bool) -> None:
        """Forget what is older than the time limit, and the oldest of the rest while over the memory limit."""
        if self._recent:
            self._by_age.append((now, self._recent))
            self._recent = []
        while self._by_age:
            is_old = by_age and self._by_age[0][0] + self._seconds < now
            if not is_old and self._weight <= self._max_bytes:
                return
            for trace_id in self._by_age.popleft()[1]:
                if (closed := self.get(trace_id)) is None:
                    continue
                if trace_id in unfinished or (closed.renewed and self._weight < 1.25 * self._max_bytes):
                    closed.renewed = False
                    self._recent.append(trace_id)
                else:
                    self.forget(trace_id)


def _cut(joined: bytes, size: int) -> list[bytes]:
    return [joined[start : start + size] for start in range(0, len(joined), size)]
