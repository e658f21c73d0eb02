"""How likely a trace is to fail, learned online from a few verdicts. No I/O, no clock.

Two models are added up, since failures come in two ways:

- From many small things together. That is a Bayesian probit regression, with a mean and a variance for each weight.
  A slot that is seldom seen moves far on one verdict. A trace unlike any that was judged is uncertain, which raises its
  chance, and so it gets explored.
- From one thing, such as a tier, a tool's error or a topic. So each slot also has a chance of being *hot*: of making
  a large share of its traces fail, whatever else is in them. That is found after two or three failures.

Every trace, judged or not, teaches it what is usual. It holds sums for each slot, and nothing of any one trace.
"""

import math
from array import array
from operator import itemgetter, mul
from typing import NamedTuple

import msgspec

from tracegrade_collector.workers.features import FACTS, NUMBERS, SIGNS, UNSUPPORTED, WORDS, Features, slot_of

# Before any verdict: the variance that each part of a trace adds to its score, against noise of `_NOISE`
_ANSWER, _OPENING, _QUESTION, _FACT, _SIGN, _NUMBER, _UNSUPPORTED = 8.0, 2.0, 3.0, 0.4, 3.0, 0.2, 1.5
_NOISE, _BIAS, _BIAS_VARIANCE = 2.9, -4.0, 0.5
_HOT_AT_FIRST = {WORDS: 0.002, FACTS: 0.05, SIGNS: 0.2, NUMBERS: 0.0}
_HOT_FAILURES = 0.4
_UNUSUAL = 1.3  # standard deviations, beyond which a number is a fact too
_COMMON = 0.6  # a fact that more of the traces have tells them no longer apart
# Traffic drifts, so nothing is ever known for good.
_FORGETTING = 0.003
_REMEMBERED_TRACES = 20_000
_REMEMBERED_NUMBERS = 1000

_FIRST_HOT = array("f", [chance for kind, chance in _HOT_AT_FIRST.items() for _ in kind])


class Vector(NamedTuple):
    """A trace's slots, each with how strongly it has it."""

    slots: list[int]
    values: list[float]


class Saved(msgspec.Struct):
    """A model, for the disk."""

    traces: float
    verdicts: int
    failures: int
    bias: tuple[float, float]
    tables: list[bytes]


class Model:
    """Give each trace to `observe` once. Its vector then serves `risk` and `learn`."""

    def __init__(self, saved: Saved | None = None) -> None:
        """Raises `ValueError` if `saved` is damaged."""
        zeros = array("f", [0.0]) * NUMBERS.stop
        self._seen, self._weights, self._hot = zeros[:], zeros[:], _FIRST_HOT[:]
        self._variances = array("f", [1.0]) * NUMBERS.stop
        self._means, self._spreads = zeros[: len(NUMBERS)], zeros[: len(NUMBERS)]
        self._tables = self._seen, self._weights, self._variances, self._hot, self._means, self._spreads
        self._traces, self._bias, self._bias_variance = 0.0, _BIAS, _BIAS_VARIANCE
        self.verdicts = self.failures = 0
        if saved:
            self._traces, self.verdicts, self.failures = saved.traces, saved.verdicts, saved.failures
            self._bias, self._bias_variance = saved.bias
            for table, raw in zip(self._tables, saved.tables, strict=True):
                memoryview(table).cast("B")[:] = raw

    def saved(self) -> Saved:
        bias = self._bias, self._bias_variance
        return Saved(self._traces, self.verdicts, self.failures, bias, [table.tobytes() for table in self._tables])

    def observe(self, features: Features) -> Vector:
        if self._traces >= _REMEMBERED_TRACES:
            self._traces /= 2
            self._seen[: NUMBERS.start] = array("f", [count / 2 for count in self._seen[: NUMBERS.start]])
        self._traces += 1
        vector = Vector([], [])
        self._add_words(vector, features.answer, _ANSWER)
        self._add_words(vector, features.opening, _OPENING)
        self._add_words(vector, features.question, _QUESTION)
        unusual = self._add_numbers(vector, features.numbers)
        self._add_facts(vector, features.facts + unusual, _FACT)
        self._add_facts(vector, features.signs, _SIGN)
        return vector

    def risk(self, vector: Vector) -> float:
        """The chance that the trace fails."""
        chance = _normal_below(self._score(vector)[0])
        hot = min(sum(_at(vector, self._hot)), 1)
        return chance + hot * max(_HOT_FAILURES - chance, 0.05)

    def learn(self, vector: Vector, *, failed: bool) -> None:
        self.verdicts += 1
        self.failures += failed
        score, spread = self._score(vector)
        sign = 1 if failed else -1
        # The mean and the variance of a normal that is cut off where the verdict would have been the other
        margin = max(sign * score, -6)
        surprise = math.exp(-margin * margin / 2) / math.sqrt(math.tau) / _normal_below(margin)
        step, certainty = sign * surprise / spread, surprise * (surprise + margin) / spread**2
        self._bias += step * self._bias_variance
        self._bias_variance *= 1 - certainty * self._bias_variance
        self._bias_variance += (_BIAS_VARIANCE - self._bias_variance) * _FORGETTING

        otherwise = min(max(_normal_below(score), 0.02), 0.7 * _HOT_FAILURES)
        evidence = _HOT_FAILURES / otherwise if failed else (1 - _HOT_FAILURES) / (1 - otherwise)
        weights, variances, hot = self._weights, self._variances, self._hot
        for slot, value in zip(*vector, strict=True):
            variance, chance = variances[slot], hot[slot]
            weights[slot] = weights[slot] * (1 - _FORGETTING / 2) + step * variance * value
            variance *= 1 - certainty * variance * value * value
            variances[slot] = variance + (1 - variance) * _FORGETTING
            chance = chance * evidence / (chance * evidence + 1 - chance)
            hot[slot] = min(max(chance, _FIRST_HOT[slot] / 50), 0.99)

    def _score(self, vector: Vector) -> tuple[float, float]:
        """In standard deviations, and the size of one."""
        values = vector.values
        mean = self._bias + sum(map(mul, values, _at(vector, self._weights)))
        doubt = self._bias_variance + sum(map(mul, map(mul, values, values), _at(vector, self._variances)))
        spread = math.sqrt(_NOISE + doubt)
        return mean / spread, spread

    def _add_words(self, vector: Vector, slots: list[int], variance: float) -> None:
        """Rare words count for more, and a long text for no more than a short one."""
        seen, traces, rarities, log2 = self._seen, self._traces + 2, [], math.log2
        for slot in slots:
            seen[slot] = count = seen[slot] + 1
            rarities.append(log2(traces / (count + 1)))
        scale = math.sqrt(variance / (math.hypot(*rarities) ** 2 + 2))
        vector.slots.extend(slots)
        vector.values.extend([rarity * scale for rarity in rarities])

    def _add_facts(self, vector: Vector, slots: list[int], variance: float) -> None:
        seen, scale = self._seen, math.sqrt(variance)
        for slot in slots:
            seen[slot] = count = seen[slot] + 1
            # What has been seen once is an id, unless it is a sign.
            if (share := count / self._traces) < _COMMON and (count > 1 or slot in SIGNS):
                vector.slots.append(slot)
                vector.values.append((1 - share) * scale)

    def _add_numbers(self, vector: Vector, numbers: dict[int, float]) -> list[int]:
        """Each in standard deviations from its mean. Gives a fact for each that is unusual."""
        seen, means, spreads, unusual = self._seen, self._means, self._spreads, []
        for slot, number in numbers.items():
            if (count := seen[slot] + 1) <= _REMEMBERED_NUMBERS:
                seen[slot] = count
            place = slot - NUMBERS.start
            gap, spread = number - means[place], spreads[place]
            means[place] += gap / count
            left = gap - gap / count
            spreads[place] = spread = spread + (gap * left - spread) / count
            deviation = left / math.sqrt(spread + 1e-6)
            if not -_UNUSUAL <= deviation <= _UNUSUAL:
                unusual.append(slot_of(FACTS, slot, deviation > 0))
                deviation = min(max(deviation, -3), 3)
            vector.values.append(deviation * (_UNSUPPORTED if slot == UNSUPPORTED else _NUMBER) ** 0.5)
        vector.slots.extend(numbers)
        return unusual


def _at(vector: Vector, table: "array[float]") -> tuple[float, ...]:
    """A vector always has several slots, since every trace has sizes."""
    return itemgetter(*vector.slots)(table)  # type: ignore[no-any-return]


def _normal_below(score: float) -> float:
    return math.erfc(-score / math.sqrt(2)) / 2
