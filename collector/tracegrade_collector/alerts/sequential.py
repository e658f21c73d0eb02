"""A sequential test for a rise in failures, which may be looked at after every verdict.

It is a CUSUM: each verdict adds its log-likelihood ratio of "the odds of failing have risen" to "they are as in the
baseline", and the sum never goes below 0. Verdicts join the baseline only when the sum is back at 0, so a rise is not
learned while it is being weighed. `python -m benchmarks.alerts` measures the delay and the false alarms.
"""

import math

import msgspec

PASS, FAIL = b"\x01", b"\x02"
MIN_BASELINE = 100
_MAX_BASELINE = 20_000  # beyond which older verdicts fade
_ODDS_RATIO = 2.25  # from 10% to 20%. A rise of about half as much is the least that adds up
_TO_FIRE, _TO_RECOVER = 13.0, 9.0
# The sum takes the baseline for exact. So the rise must also stand out by this many standard errors of both.
_LEAST_Z = 4.7


class Count(msgspec.Struct, array_like=True):
    """Verdicts, and the failures among them."""

    verdicts: float = 0
    failures: float = 0

    @property
    def rate(self) -> float:
        return self.failures / self.verdicts if self.verdicts else 0.0

    def learn(self, more: "Count") -> None:
        fade = min(1, _MAX_BASELINE / (self.verdicts + more.verdicts or 1))
        self.verdicts, self.failures = (self.verdicts + more.verdicts) * fade, (self.failures + more.failures) * fade


class RiseTest(msgspec.Struct, array_like=True):
    """One stream of verdicts against a baseline."""

    is_firing: bool = False
    evidence: float = 0.0  # of a rise, or while it is firing, of the recovery
    window: Count = msgspec.field(default_factory=Count)  # since the evidence of the rise began
    calm: Count = msgspec.field(default_factory=Count)  # the same for the recovery
    risen: Count = msgspec.field(default_factory=Count)  # between the two

    @property
    def level(self) -> Count:
        """What the failures have risen to. The window may have begun before they did."""
        return self.risen if self.risen.verdicts >= MIN_BASELINE else self.window

    def add(self, verdicts: bytes, baseline: Count, *, learns: bool) -> int:
        """Take `PASS`es and `FAIL`s until the state changes, and say how many that was."""
        taken, was_firing = 0, self.is_firing
        while taken < len(verdicts) and self.is_firing == was_firing:
            failure = verdicts.find(FAIL, taken)
            passes = (len(verdicts) if failure < 0 else failure) - taken
            if self.is_firing:
                taken += self._weigh_recovery(passes, failure >= 0, baseline)
            else:
                taken += self._weigh_rise(passes, failure >= 0, baseline, learns)
        return taken

    def _weigh_rise(self, passes: int, failed: bool, baseline: Count, learns: bool) -> int:
        for_failure, for_pass = _weights(usual := _usual(baseline), _risen(usual))
        self.window.verdicts += passes
        self.evidence += passes * for_pass
        # A window that outgrows the baseline without standing out from it shows that the baseline was off.
        if self.evidence <= 0 or baseline.verdicts < max(MIN_BASELINE, self.window.verdicts):
            if learns:
                baseline.learn(self.window)
            self.evidence, self.window = 0.0, Count()
        if failed:
            self.window.verdicts += 1
            self.window.failures += 1
            self.evidence += for_failure
            if self.evidence >= _TO_FIRE and _z(self.window, baseline) >= _LEAST_Z:
                self.is_firing, self.evidence, self.calm, self.risen = True, 0.0, Count(), Count()
        return passes + failed

    def _weigh_recovery(self, passes: int, failed: bool, baseline: Count) -> int:
        # After a large rise, the rival is a part of it. Against the least rise, a recovery would take long to show.
        usual = _usual(baseline)
        for_failure, for_pass = _weights(max(_risen(usual), usual + (self.level.rate - usual) / 3), usual)
        if self.evidence + passes * for_pass >= _TO_RECOVER:
            needed = min(passes, math.ceil((_TO_RECOVER - self.evidence) / for_pass))
            self.calm.verdicts += needed
            self.is_firing, self.evidence, self.window = False, 0.0, Count()
            return needed
        self.evidence += passes * for_pass + failed * for_failure
        self.calm.verdicts += passes + failed
        self.calm.failures += failed
        if self.evidence <= 0:
            self.risen.learn(self.calm)
            self.evidence, self.calm = 0.0, Count()
        return passes + failed


def _usual(baseline: Count) -> float:
    return (baseline.failures + 0.5) / (baseline.verdicts + 1)


def _risen(rate: float) -> float:
    return _ODDS_RATIO * rate / (1 + (_ODDS_RATIO - 1) * rate)


def _weights(rate: float, rival: float) -> tuple[float, float]:
    """What a failure and a pass say for the rival."""
    return math.log(rival / rate), math.log((1 - rival) / (1 - rate))


def _z(window: Count, baseline: Count) -> float:
    """From the likelihood ratio, which unlike the normal approximation holds for a handful of failures."""
    if window.rate <= baseline.rate:
        return 0.0
    both = Count(window.verdicts + baseline.verdicts, window.failures + baseline.failures)
    return math.sqrt(max(0, 2 * (_log_likelihood(window) + _log_likelihood(baseline) - _log_likelihood(both))))


def _log_likelihood(count: Count) -> float:
    parts = count.failures, count.verdicts - count.failures
    return sum(part * math.log(part / count.verdicts) for part in parts if part > 0)
