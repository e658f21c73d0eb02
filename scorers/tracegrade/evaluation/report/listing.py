"""Which rows a page lists, in what order, and which filters find them.

A facet is one choice in a filter. "failed " is any failure, "failed tone" one of that metric, " tone" any result of
it, and "tag topic: billing" a tag. The page filters by facets alone, so it can count the rows that it does not hold.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from tracegrade.evaluation.analysis.metrics import Tally
from tracegrade.evaluation.analysis.stats import share_interval
from tracegrade.evaluation.comparison import ComparisonResult
from tracegrade.evaluation.report.rows import state_of, tags_of
from tracegrade.evaluation.runs.records import Row

MAX_ROWS = 2_000
_MAX_TAGS = 200
_MAX_TAG = 120  # characters
_STATES = ("worse", "failed", "error", "better", "changed", "unscored", "passed")  # in the order shown


class Listing:
    """The facets of every row of a run."""

    def __init__(self, tally: Tally, comparison: ComparisonResult | None) -> None:
        self.changes = _changes(comparison) if comparison else {}
        self.states: dict[int, list[str]] = {}
        self._tally = tally
        self._failed_before = _failed_before(comparison) if comparison else {}
        self._facets: dict[int, tuple[str, ...]] = {}
        self._ranks: dict[int, tuple[int, bool, int]] = {}
        self._tags: defaultdict[tuple[str, str], list[int]] = defaultdict(list)

    def add(self, row: Row) -> None:
        position, changes = row.position, self.changes.get(row.position, {})
        if row.failure is not None and position in self._failed_before:
            changes.update(dict.fromkeys(changes, "worse"))
        states = self.states[position] = _states(row, changes)
        pairs = {(state, "") for state in states} | {(way, name) for name, way in changes.items()}
        pairs |= set(self._outcomes(row))
        pairs |= {("", name) for _, name in pairs if name}
        self._facets[position] = tuple(sorted(sys.intern(f"{state} {name}") for state, name in pairs))
        newly_failed = (_failed(row) & changes.keys()) - self._failed_before.get(position, set())
        is_regression = states[0] == "worse" and bool(row.failure is not None or newly_failed)
        self._ranks[position] = _STATES.index(states[0]), not is_regression, position
        for key, value in tags_of(row).items():
            if len(key) + len(value) <= _MAX_TAG:
                self._tags[key, value].append(position)

    def _outcomes(self, row: Row) -> Iterator[tuple[str, str]]:
        for grade in row.grades:
            yield from ((state_of(score), score.name) for score in grade.scores)
            # An error or a skip is the scorer's, and so counts under each of its metrics.
            names = self._tally.names_of(grade.scorer) or [grade.scorer]
            if grade.error:
                yield from (("error", name) for name in names)
            if any(call.skip is not None and call.why_skipped != "filtered" for call in grade.each_call):
                yield from (("skipped", name) for name in ("", *names))

    def by_tag(self) -> list[dict[str, Any]]:
        """The tags that tell rows apart, those whose rows most surely fail first."""
        values = Counter(key for key, _ in self._tags)
        found = []
        for (key, value), positions in self._tags.items():
            is_id = len(positions) == 1 and values[key] > _MAX_TAGS // 10
            if is_id or len(positions) == len(self._facets):
                continue
            counts = Counter(facet for position in positions for facet in self._facets[position])
            failures = Counter({name: counts[f"failed {name}"] for name in self._tally.series})
            bad = sum(not {"failed", "error"}.isdisjoint(self.states[position]) for position in positions)
            tag = {"name": f"{key}: {value}", "rows": len(positions), "failsMost": (+failures).most_common(1)}
            tag |= {state: counts[f"{state} "] for state in ("failed", "error", "worse")}
            found.append((share_interval(bad / len(positions), len(positions), 0.95)[0] * bool(bad), tag, positions))
        found.sort(key=lambda each: (-each[0], -len(each[2])))
        for _, tag, positions in found[:_MAX_TAGS]:
            for position in positions:
                self._facets[position] += (sys.intern(f"tag {tag['name']}"),)
        return [tag for _, tag, _ in found[:_MAX_TAGS]]

    def chosen(self) -> list[int]:
        """The positions to list, in order. Half of the room is shared out among the facets, rarest first."""
        order = sorted(self._ranks, key=self._ranks.__getitem__)
        members = defaultdict(list)
        for position in order:
            for facet in self._facets[position]:
                members[facet].append(position)
        each = max(1, MAX_ROWS // (2 * len(members) or 1))
        examples = [position for rows in sorted(members.values(), key=len) for position in rows[:each]]
        kept = list(dict.fromkeys(examples + order))[:MAX_ROWS]
        return sorted(kept, key=self._ranks.__getitem__)

    def index(self, listed: list[int]) -> dict[str, Any]:
        """Facets by number: those of each listed row, and each set that other rows have, with how many do."""
        names = sorted({facet for facets in self._facets.values() for facet in facets})
        numbers, is_listed = {name: number for number, name in enumerate(names)}, set(listed)
        left_out = Counter(facets for position, facets in self._facets.items() if position not in is_listed)
        return {
            "facets": names,
            "listed": [[numbers[facet] for facet in self._facets[position]] for position in listed],
            "leftOut": [([numbers[facet] for facet in facets], count) for facets, count in left_out.items()],
        }


def _changes(comparison: ComparisonResult) -> dict[int, dict[str, str]]:
    """How each metric moved on each row. A number with no known direction only changes."""
    changes: dict[int, dict[str, str]] = {}
    for name, metric in comparison.scorers.items():
        for way, moved in (("worse", metric.worse), ("better", metric.better)):
            for change in moved:
                changes.setdefault(change.row - 1, {})[name] = way if metric.has_direction else "changed"
    return changes


def _failed_before(comparison: ComparisonResult) -> dict[int, set[str]]:
    """The metrics that each row's partner failed, if the baseline answered it."""
    partners = dict(comparison.pairs)
    answered = (row for row in comparison.baseline.rows() if row.position in partners and row.failure is None)
    return {partners[row.position]: _failed(row) for row in answered}


def _failed(row: Row) -> set[str]:
    failing = (grade for grade in row.grades if grade.passed is False)
    return {score.name for grade in failing for score in grade.scores if score.passed is False}


def _states(row: Row, changes: dict[str, str]) -> list[str]:
    has_failed = any(grade.passed is False for grade in row.grades)
    has_error = row.failure is not None or any(grade.error for grade in row.grades)
    is_scored = any(grade.scores for grade in row.grades)
    applies = {"failed": has_failed, "error": has_error, "unscored": not is_scored}
    applies |= {"passed": is_scored and not has_failed and not has_error} | dict.fromkeys(changes.values(), True)
    return [state for state in _STATES if applies.get(state)]
