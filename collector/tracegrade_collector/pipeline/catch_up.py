"""Decides whether a backlog is read at the pace of the slow scorers. It does no I/O, and is told the time.

What an outage, a restart or a new partition leaves was not the scorers' doing, so it waits on disk until they can take
it. But newer spans wait behind it. So a scorer under which it does not shrink is no longer waited for.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

_BACKLOG_SECONDS = 1
_LEAST_TRIAL = 10
_NEARLY_FULL = 0.9


class Backlog(NamedTuple):
    """The journal, and the slow scorers' calls, at one moment."""

    lag: float
    unread_bytes: float
    fullness: float
    admitted: Mapping[str, int]  # calls that have ever been queued, by scorer
    queued: Mapping[str, int]  # those that have yet to start
    behind: Collection[str]  # the scorers that reading is waiting for


class CatchUp:
    """Says whether a backlog is being paced (`is_on`), and which scorers are `too_slow` to wait for."""

    def __init__(self, hold_seconds: float, settle_seconds: float, *, inherited: bool) -> None:
        """`inherited` says that an earlier run has left a backlog."""
        self._trial_seconds = max(hold_seconds / 4, _LEAST_TRIAL)
        self._closing_seconds = 2 * settle_seconds + 1  # for which the last traces that were read stay open
        self.is_on = inherited
        self.too_slow: set[str] = set()
        self._last: tuple[float, Backlog] | None = None
        self._trial: tuple[float, Backlog] | None = None  # from when it must shrink
        self._lagged_at: float | None = None
        self._admitted_before: Mapping[str, int] = {}
        self._read_bytes = self._outage_seconds = 0.0

    def update(self, now: float, backlog: Backlog, *, outage: bool, backend_behind: bool) -> None:
        then, last = self._last or (now, backlog)
        self._last = now, backlog
        has_jumped = backlog.lag - last.lag > now - then + _BACKLOG_SECONDS  # with a new partition
        self._outage_seconds = self._outage_seconds + now - then if outage else 0
        # One failed request in the middle of a backlog is no new outage, and gives no scorer another trial.
        is_new_outage = outage and (not self.is_on or self._outage_seconds > self._trial_seconds)
        if has_jumped or (is_new_outage and backlog.lag > _BACKLOG_SECONDS):
            if not self.is_on:
                self._admitted_before, self._read_bytes = backlog.admitted, 0.0
            self.is_on, self.too_slow, self._trial, self._lagged_at = True, set(), None, now
        if not self.is_on:
            return
        self._read_bytes += max(last.unread_bytes - backlog.unread_bytes, 0)
        if self._lagged_at is None or backlog.lag > _BACKLOG_SECONDS or backlog.behind:
            self._lagged_at = now
        if now - self._lagged_at > self._closing_seconds:
            self.is_on = False
        elif self._trial is None:
            self._trial = now, backlog
        elif backend_behind:  # this time, and what came in it, count against no scorer
            since, before = self._trial
            unread = before.unread_bytes + backlog.unread_bytes - last.unread_bytes
            self._trial = since + now - then, before._replace(unread_bytes=unread)
        elif backlog.behind and now - self._trial[0] > self._trial_seconds:
            self.too_slow.update(name for name in backlog.behind if not self._shrank(name, self._trial[1], backlog))
            self._trial = now, backlog
        elif backlog.fullness > _NEARLY_FULL and backlog.unread_bytes > self._trial[1].unread_bytes + 2**20:
            self.too_slow.update(backlog.behind)  # senders would be refused before the trial ends

    def _shrank(self, scorer: str, before: Backlog, after: Backlog) -> bool:
        """One read can be minutes of a slow judge's work, so queued calls count as the bytes that they came in."""
        calls = after.admitted[scorer] - self._admitted_before.get(scorer, 0)
        done = before.queued.get(scorer, 0) - after.queued.get(scorer, 0)
        grown = after.unread_bytes - before.unread_bytes
        return grown < done * max(self._read_bytes, 1) / max(calls, 1) or grown < 0
