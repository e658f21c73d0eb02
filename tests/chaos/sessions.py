"""Holds the collector to its promises on sessions: each gets an outcome, and a score is of all its turns."""

from collections import Counter

from tests.chaos import stream

SCORER = "story"


class SessionLedger:
    def __init__(self, broken):
        self.outcomes = Counter()  # first ones, by kind
        self.skips = Counter()  # by reason
        self._broken = broken
        self._answered, self._exposed = set(), set()

    def expose(self, sessions):
        """Damage may cost these their score."""
        self._exposed.update(sessions)

    def unanswered(self, traces):
        return set(range(stream.session_of(traces))) - self._answered

    def note(self, number, kind, detail):
        session = stream.session_of(number)
        if session not in self._answered:
            self.outcomes[kind] += 1
            if kind == "skip":
                self.skips[detail] += 1
        if not self._is_right(session, kind, detail):
            self._broken(f"{SCORER} has an outcome that it should not", f"session {session}: {kind} {detail!r}")
        self._answered.add(session)

    def missing(self, traces):
        return self.unanswered(traces) - self._exposed

    def audit(self, traces):
        for session in sorted(self.missing(traces)):
            self._broken(f"a session has no outcome from {SCORER}", f"session {session}")

    def _is_right(self, session, kind, detail):
        if kind == "score":
            return detail == stream.story(session)
        if kind == "error":
            return "worker" in detail
        # One that has its score may be heard of again, when the record of that is damaged.
        may_be_damaged = session in self._exposed or session in self._answered
        return "overloaded" in detail or (may_be_damaged and "damaged" in detail)
