"""The tests of one scorer on one service, as one incident. It does no I/O, and is told the time."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from itertools import compress

import msgspec

from tracegrade_collector.alerts.sequential import FAIL, Count, RiseTest
from tracegrade_collector.telemetry.metrics import MAX_LABEL_VALUES

Part = tuple[str, str]  # a label and its value
WHOLE: Part = ("", "")
EXAMPLES = 5
LASTING_SECONDS = 86_400
_ROLLED_BACK = 100  # verdicts in a row from the version before, which a rolling upgrade would mix with the new one's
_LEAST_ABSENCE, _GAPS = 300, 5  # verdicts of the service without a part, and how many times its longest gap


class Ending(StrEnum):
    """Why an incident is over."""

    RECOVERED = "recovered"
    GONE = "gone"  # the traffic that failed has stopped
    LASTED = "lasted"  # and is the baseline now
    NEW_VERSION = "new_version"


class Incident(msgspec.Struct, array_like=True):
    """The time for which any of the tests fires."""

    rose_at: float
    part: Part  # the first that fired
    window: Count
    baseline: Count
    began: int  # the verdicts of the service before the rise, roughly
    trace_ids: list[bytes]
    ending: Ending | None = None
    calm: Count | None = None  # the verdicts that showed the recovery


class _Series(msgspec.Struct, array_like=True):
    test: RiseTest = msgspec.field(default_factory=RiseTest)
    own: Count | None = None  # a baseline in place of the service's
    fired_at: float = 0.0
    began: int = 0  # these three count the verdicts of the service
    last: int = 0
    longest_gap: int = 0
    trace_ids: list[bytes] = []  # of its last failures


class Watch(msgspec.Struct, array_like=True):
    """Tests the whole service, and each value of each label, against the whole service's past."""

    version: str | None
    former_version: str | None = None
    strays: int = 0  # verdicts of that version since the last of this one
    seen: int = 0
    seen_at: float = 0.0
    baseline: Count = msgspec.field(default_factory=Count)
    series: dict[Part, _Series] = {}
    incident: Incident | None = None  # the last one

    def firing(self) -> dict[Part, bool]:
        return {WHOLE: False} | {part: each.test.is_firing for part, each in self.series.items()}

    def add(
        self,
        verdicts: bytes,
        trace_ids: Sequence[bytes],
        labels: Mapping[str, Sequence[str | None]],
        version: str | None,
        now: float,
    ) -> None:
        """`trace_ids` has one for each failure, and `labels` a value for each verdict."""
        if not self._is_current(version, len(verdicts)):
            return
        self.seen, self.seen_at = self.seen + len(verdicts), now
        for label, values in labels.items():
            of_failures = list(compress(values, map(FAIL[0].__eq__, verdicts)))
            for value in filter(None, dict.fromkeys(values)):
                if (label, value) in self.series or len(self.series) <= MAX_LABEL_VALUES * len(labels):
                    its_verdicts = bytes(compress(verdicts, [each == value for each in values]))
                    its_ids = list(compress(trace_ids, [each == value for each in of_failures]))
                    self._add((label, value), its_verdicts, its_ids, self.seen - len(verdicts), now)
        self._add(WHOLE, verdicts, trace_ids, self.seen - len(verdicts), now)
        for part, series in list(self.series.items()):
            absence = self.seen - series.last
            is_gone = absence > max(_LEAST_ABSENCE, _GAPS * series.longest_gap)
            if is_gone and (series.test.is_firing or absence > 100 * _LEAST_ABSENCE):
                del self.series[part]
                self._end_unless_firing(Ending.GONE)
        self.tick(now)

    def tick(self, now: float) -> None:
        """A rise that has lasted becomes the baseline, or it would hide every later one."""
        if self.incident is None or self.incident.ending:
            return
        for part, series in self.series.items():
            if series.test.is_firing and now - series.fired_at > LASTING_SECONDS:
                is_gone = now - self.seen_at > LASTING_SECONDS / 2
                if not is_gone and part == WHOLE:
                    self.baseline = series.test.level
                elif not is_gone:
                    series.own = series.test.level
                series.test = RiseTest()
                self._end_unless_firing(Ending.GONE if is_gone else Ending.LASTED)

    def _is_current(self, version: str | None, count: int) -> bool:
        if version == self.version:
            self.strays = 0
            return True
        self.strays += count
        if version == self.former_version and self.strays < _ROLLED_BACK:
            return False
        self.version, self.former_version, self.strays = version, self.version, 0
        self.baseline, self.series = Count(), {}
        self._end_unless_firing(Ending.NEW_VERSION)
        return True

    def _add(self, part: Part, verdicts: bytes, trace_ids: Sequence[bytes], before: int, now: float) -> None:
        series = self.series.get(part) or self.series.setdefault(part, _Series(last=before))
        series.longest_gap = max(series.longest_gap, (self.seen - series.last) // len(verdicts), before - series.last)
        series.last, test, baseline = self.seen, series.test, series.own or self.baseline
        while verdicts:
            was_firing, earlier = test.is_firing, test.window.verdicts
            taken = test.add(verdicts, baseline, learns=part == WHOLE or series.own is not None)
            failures = verdicts.count(FAIL, 0, taken)
            series.trace_ids = [*series.trace_ids, *trace_ids[:failures]][-EXAMPLES:]
            verdicts, trace_ids = verdicts[taken:], trace_ids[failures:]
            if not was_firing and (not earlier or test.window.verdicts != earlier + taken):
                series.began = self.seen - len(verdicts) - int(test.window.verdicts) if part == WHOLE else before
            if test.is_firing and not was_firing:
                series.fired_at = now
                self._begin_unless_begun(part, series, baseline, now)
            elif was_firing and not test.is_firing:
                self._end_unless_firing(Ending.RECOVERED, test.calm)

    def _begin_unless_begun(self, part: Part, series: _Series, baseline: Count, now: float) -> None:
        if self.incident is None or self.incident.ending:
            # The replicas' clocks differ, and this is what tells one incident from the next.
            rose_at = max(now, self.incident.rose_at + 1e-3) if self.incident else now
            counts = msgspec.structs.replace(series.test.window), msgspec.structs.replace(baseline)
            self.incident = Incident(rose_at, part, *counts, series.began, series.trace_ids[::-1])

    def _end_unless_firing(self, ending: Ending, calm: Count | None = None) -> None:
        if self.incident and not self.incident.ending and not any(self.firing().values()):
            self.incident.ending, self.incident.calm = ending, calm and msgspec.structs.replace(calm)
