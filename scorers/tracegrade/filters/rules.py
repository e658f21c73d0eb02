"""`also_when`: a filter that also sees other scorers' results on the trace, and people's feedback.

Those come later than the trace, and from other processes. So a rule is tested in two steps: `read` asks the trace
once, and `decide` needs only that reading and the values that have come so far.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from tracegrade.assessments import as_number
from tracegrade.filters import Filter, _Key, _Test
from tracegrade.filters.syntax import Clause
from tracegrade.text import compact, did_you_mean

if TYPE_CHECKING:
    from tracegrade.traces import Trace

Values = Mapping[str, Sequence[Any]]  # by the assessment's name

_SPELLINGS = {0.0: (False, "no", "fail"), 1.0: (True, "yes", "pass")}


class Reading(NamedTuple):
    """All that a rule needs of a trace."""

    truths: list[tuple[int, ...]]  # of its clauses about the trace: each combination that some span gives
    arrived_with: dict[str, list[Any]]  # the values of the assessments that it names


class Rule(Filter):
    """A compiled `also_when`."""

    def __init__(self, text: str) -> None:
        self.feedback_names: set[str] = set()
        self.human_names: set[str] = set()
        # Each by the place of its clause in the text
        self._of_trace: dict[int, _Test] = {}
        self._of_values: dict[int, tuple[str, str, _Test]] = {}
        super().__init__(text)

    def read(self, trace: "Trace") -> Reading:
        known: dict[int, int] = {}
        spans = trace.data.spans if self._per_span else [None]
        truths = {tuple(test(trace, span, known) for test in self._of_trace.values()) for span in spans}
        arrived_with = {
            name: [_portable(each.value) for each in found if each.value is not None]
            for name in self.feedback_names
            if (found := trace.search_assessments(name, type="feedback"))
        }
        return Reading(list(truths), arrived_with)

    def decide(self, reading: Reading, feedback: Values, human: Values, pending: Collection[str] = ()) -> bool | None:
        """None while the answer depends on the `pending` feedback names, whose values are still to come."""
        known: dict[int, int] = {}
        unknown = []
        for place, (kind, name, test) in self._of_values.items():
            if kind == "human":
                values: Any = human.get(name, ())
            else:
                values = [*reading.arrived_with.get(name, ()), *feedback.get(name, ())]
            known[place] = test(values, None, {})
            if kind == "feedback" and name in pending:
                unknown.append(place)
        # Only clauses are ever negated, never groups. So these are the least and the most that the rule can come to.
        if self._holds(reading, known | dict.fromkeys(unknown, 0)):
            return True
        return None if unknown and self._holds(reading, known | dict.fromkeys(unknown, 1)) else False

    def _holds(self, reading: Reading, known: dict[int, int]) -> bool:
        absent: Any = None
        combinations = (known | dict(zip(self._of_trace, truths, strict=True)) for truths in reading.truths)
        return any(self._test(absent, None, each) for each in combinations)

    def _clause(self, clause: Clause) -> _Test:
        test, (kind, name) = super()._clause(clause), _assessment_of(clause)
        if kind:
            (self.human_names if kind == "human" else self.feedback_names).add(name)
            self._of_values[clause.key_at] = kind, name, test
        else:
            self._of_trace[clause.key_at] = test
        return lambda trace, span, known: known[clause.key_at]

    def _key(self, clause: Clause) -> tuple[_Key, str]:
        kind, name = _assessment_of(clause)
        return (_Key(_in_every_spelling, "any"), name) if kind else super()._key(clause)


@lru_cache(maxsize=1024)
def compile_rule(text: str) -> Rule:
    """Raises `FilterError`, with the position of the mistake."""
    return Rule(text)


def _assessment_of(clause: Clause) -> tuple[str, str]:
    kind, dot, name = clause.key.partition(".")
    return (kind.lower(), name) if dot and kind.lower() in ("feedback", "human") else ("", "")


def _in_every_spelling(values: Sequence[Any], _: str) -> Iterator[Any]:
    """Whoever writes a rule need not know whether a scorer says false, no or fail."""
    for value in values:
        yield value
        if isinstance(value, bool | str) and (number := as_number(value)) is not None:
            yield from _SPELLINGS[number]


def _portable(value: Any) -> Any:
    return value if isinstance(value, bool | float) else compact(value).encode(errors="replace").decode()


def cycles_among(rules: Mapping[str, str | None]) -> dict[str, str]:
    """Given each scorer's rule: those that would wait for their own result, each with a message that says so."""
    needs = {name: sorted(compile_rule(text).feedback_names) for name, text in rules.items() if text}
    found = {}
    for name in needs:
        paths, seen = [[name]], set()
        for path in paths:
            if name in (following := needs.get(path[-1], [])):
                chain = ", which waits for ".join(map(repr, [*path[1:], name]))
                found[name] = f"The also_when rules make a cycle: {name!r} waits for {chain}. Change one of them."
                break
            paths += [[*path, other] for other in following if other not in seen]
            seen.update(following)
    return found


def doubts_about(name: str, filter_string: str | None, also_when: str | None, live: Collection[str]) -> list[str]:
    """Why a scorer's filter or rule may never match, given the names of the live scorers of traces."""
    doubts = []
    for other in sorted(compile_rule(filter_string).feedback_names.intersection(live)) if filter_string else ():
        doubts.append(
            f"The filter of {name!r} names feedback.{other}, but a filter sees only the assessments that a trace "
            f"arrived with. To follow the live scorer {other!r}, move that clause to also_when (--also-when)."
        )
    for other in sorted(compile_rule(also_when).feedback_names.difference(live)) if also_when else ():
        doubts.append(
            f"The also_when of {name!r} names feedback.{other}, and no live scorer of traces has that name."
            f"{did_you_mean(other, live)} It has a value only if a scorer returns a Feedback named {other!r}, or a "
            "trace arrives with one."
        )
    return doubts
