"""Holds the collector to its promises, span by span, in about 20 bytes a trace.

Each trace has a slot for each of its spans, one for each scorer's outcome, and one for its paid verdict. A slot
counts its copies, and its excuses: the times that a fault met it in flight. It may have one more copy than excuses.
It must have one at least, unless a damaged block held its request.
"""

import math
import threading
import time
from collections import Counter, defaultdict, deque

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tests.chaos import sessions, stream
from tests.chaos.stream import RATES, SPANS
from tests.support.spans import attributes
from tracegrade.scoring.sampling import sample_point

_OUTCOME = {name: SPANS + index for index, name in enumerate(RATES)}
_PAID = SPANS + len(RATES)
_SLOTS = _PAID + 1
_RECENT_SECONDS = 60
_RAMP = 30  # answers in a row, by which the judge must be back at its full pace


def true_verdict(number):
    return "yes" if number % 3 else "no"


def sampled(number, scorer):
    return sample_point(stream.trace_id(number)) < RATES[scorer]


class Ledger:
    def __init__(self):
        self.traces = 0
        self.owed = set()  # slots of spans that are acknowledged and have not arrived
        self.outcomes = Counter()  # first copies, by scorer and kind
        self.verdicts_in_a_row = 0  # of the judge, since it last skipped or failed
        self._starved_below = 0  # the traces that came before the judge was last back at its pace
        self._answers_in_a_row = math.inf
        self.problems, self._examples = Counter(), defaultdict(list)
        self.sessions = sessions.SessionLedger(self.broken)
        self._damaged, self._damaged_traces = set(), set()  # slots of spans, and numbers
        self._untraceable = set()  # traces of which the collector cannot know that they lack a part
        self._copies, self._excuses = bytearray(), bytearray()
        self._recent = {"exports": deque(), "verdicts": deque()}
        self._lock = threading.RLock()
        self._started = time.monotonic()

    def broken(self, promise, example=""):
        with self._lock:
            self.problems[promise] += 1
            if len(self._examples[promise]) < 3:
                self._examples[promise].append(f"{example} at {self.clock():.1f} s")

    def clock(self):
        return time.monotonic() - self._started

    def new_traces(self, count):
        with self._lock:
            self._copies += bytes(count * _SLOTS)
            self._excuses += bytes(count * _SLOTS)
            self.traces += count
            return range(self.traces - count, self.traces)

    def acknowledged(self, spans):
        with self._lock:
            slots = (number * _SLOTS + position for number, position in spans)
            self.owed.update(slot for slot in slots if not self._copies[slot])

    def owed_spans(self):
        with self._lock:
            return [divmod(slot, _SLOTS) for slot in self.owed - self._damaged]

    def journal_damaged(self, damage):
        """The requests that the block held may be lost. The others may repeat: it may have recorded their progress."""
        with self._lock:
            numbers = {number for places in damage.requests for number, _ in places}
            self.excuse(number * _SLOTS + place for number in numbers for place in range(_SLOTS))
            for number, position in (place for places in damage.held for place in places):
                self._damaged.add(number * _SLOTS + position)
                self._damaged_traces.add(number)
                if not damage.is_traceable:
                    self._untraceable.add(number)
            self.sessions.expose(map(stream.session_of, self._damaged_traces))

    def sessions_damaged(self):
        with self._lock:
            self.sessions.expose(self.sessions.unanswered(self.traces))

    def missing_sessions(self):
        with self._lock:
            return self.sessions.missing(self.traces)

    def lost_to_damage(self):
        """Spans, and how many the damaged blocks' requests had."""
        return len(self.owed & self._damaged), len(self._damaged)

    def exported(self, spans, *, taken=True):
        """Note an export, and give its slots. One that the backend has not `taken` counts no copies."""
        with self._lock:
            slots = [slot for span in spans for slot in self._slots_of(span, taken)]
            if taken:
                self.owed.difference_update(slots)
                self._count("exports", slots)
            return slots

    def paid(self, number):
        with self._lock:
            self._count("verdicts", [number * _SLOTS + _PAID])

    def judge_asked(self, *, has_room):
        """While the provider hangs or refuses, and for the calls that queued meanwhile, skips are the promise."""
        with self._lock:
            self._answers_in_a_row = self._answers_in_a_row + 1 if has_room else 0
            if self._answers_in_a_row <= _RAMP:
                self._starved_below = self.traces if self._answers_in_a_row == _RAMP else math.inf

    def excuse(self, slots):
        with self._lock:
            for slot in slots:
                self._excuses[slot] = min(self._excuses[slot] + 1, 255)

    def excuse_since(self, moment, *kinds):
        """The exports or verdicts since this `time.monotonic()` were in flight at a fault."""
        with self._lock:
            self.excuse({slot for kind in kinds for at, slots in self._recent[kind] if at >= moment for slot in slots})

    def _count(self, kind, slots):
        now, recent = time.monotonic(), self._recent[kind]
        recent.append((now, slots))
        while recent[0][0] < now - _RECENT_SECONDS:
            recent.popleft()
        for slot in slots:
            self._copies[slot] = min(self._copies[slot] + 1, 255)
            if self._copies[slot] > 1 + self._excuses[slot]:
                number, place = divmod(slot, _SLOTS)
                what = "a span" if place < SPANS else "an outcome" if place < _PAID else "a paid verdict"
                self.broken(f"{what} was repeated though it was not in flight", f"trace {number}, slot {place}")

    def _slots_of(self, span, check):
        number, position = int.from_bytes(span.trace_id[8:]), int.from_bytes(span.span_id) - 1
        is_late = span.name == "evaluation"
        if number >= self.traces or not (is_late or 0 <= position < SPANS):
            self.broken("a span arrived that was never sent", span.trace_id.hex())
            return
        # If the root was lost, the first child takes its place.
        takes_results = is_late or position == 0 or (position == 1 and number * _SLOTS in self._damaged)
        if not is_late:
            yield number * _SLOTS + position
            bare = _without_additions(span) if takes_results else span
            if check and bare != Span.FromString(stream.span(number, position)):
                self.broken("a span was changed", f"trace {number}")
        for scorer, kind, detail in _outcomes(span) if takes_results else ():
            if scorer == sessions.SCORER:
                if check:
                    self.sessions.note(number, kind, detail)
                continue
            if number in self._untraceable:
                continue
            slot = number * _SLOTS + _OUTCOME[scorer]
            yield slot
            if check:
                if not self._copies[slot]:
                    self._tally(number, scorer, kind)
                if not self._is_right(number, scorer, kind, detail):
                    self.broken(f"{scorer} has an outcome that it should not", f"trace {number}: {kind} {detail!r}")

    def _tally(self, number, scorer, kind):
        if scorer == "safety":
            self.verdicts_in_a_row = self.verdicts_in_a_row + 1 if kind == "score" else 0
            if kind == "skip" and number < self._starved_below:
                kind = "skip for want of capacity"
        self.outcomes[scorer, kind] += 1

    def _is_right(self, number, scorer, kind, detail):
        if not sampled(number, scorer):
            return False
        if kind == "skip":
            return detail.startswith("overloaded") or (detail.startswith("damaged") and number in self._damaged_traces)
        if scorer == "safety":  # a broken judge is an error, never a verdict
            return kind == "error" or (detail == true_verdict(number) and self._copies[number * _SLOTS + _PAID] > 0)
        raises = scorer == "moody" and number % 10 == 7
        if kind == "error":
            return "worker" in detail or (raises and "no sevens" in detail)
        return not raises and detail == ("true" if scorer == "moody" else f"{stream.answer(number)}: {SPANS} spans")

    def audit(self):
        """Once all is quiet: what is missing. Gives every broken promise, with examples."""
        for number in range(self.traces):
            copies = self._copies[number * _SLOTS : (number + 1) * _SLOTS]
            if any(not copies[place] and number * _SLOTS + place not in self._damaged for place in range(SPANS)):
                self.broken("an acknowledged span was lost", f"trace {number}")
            for scorer, place in _OUTCOME.items():
                if not copies[place] and sampled(number, scorer) and number not in self._damaged_traces:
                    self.broken(f"a sampled trace has no outcome from {scorer}", f"trace {number}")
        self.sessions.audit(self.traces)
        return [f"{promise} ({count} times): {self._examples[promise]}" for promise, count in self.problems.items()]

    def repeats(self):
        """Extra copies, of spans and of paid verdicts."""

        def extra(place):
            column = self._copies[place::_SLOTS]
            return sum(column) - len(column) + column.count(0)

        return sum(map(extra, range(SPANS))), extra(_PAID)


def _without_additions(span):
    bare = Span()
    bare.CopyFrom(span)
    del bare.events[:], bare.attributes[:]
    bare.attributes.extend(pair for pair in span.attributes if not pair.key.startswith(("eval.", "tracegrade.")))
    return bare


def _outcomes(span):
    """Each as its scorer, its kind, and its label, cause or reason."""
    notes = {pair.key: pair.value.string_value for pair in span.attributes}
    for event in map(attributes, span.events):
        scorer, label = event["gen_ai.evaluation.name"], event.get("gen_ai.evaluation.score.label")
        if label is None and "error.type" in event:
            yield scorer, "error", notes[f"tracegrade.error.{scorer}"]
        else:
            yield scorer, "score", label
    for scorer in *RATES, sessions.SCORER:
        if reason := notes.get(f"tracegrade.skipped.{scorer}"):
            yield scorer, "skip", reason
