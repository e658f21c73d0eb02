"""The `also_when` rules of the scorers in force: which waits for which, and whether one holds for a trace."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from graphlib import TopologicalSorter
from typing import Any

from tracegrade import keys
from tracegrade.annotation import Result
from tracegrade.annotation.encode import ROOT
from tracegrade.filters.rules import Reading, Values, compile_rule
from tracegrade.traces.values import decode_pairs
from tracegrade.traces.views_pb2 import SpanPairs
from tracegrade_collector.system.cpu_limit import Overrun, within
from tracegrade_collector.telemetry.logs import warn_rarely
from tracegrade_collector.workers.applicability import has_pattern
from tracegrade_collector.workers.protocol import ScorerInfo

_PATTERN_SECONDS = 0.02


class Rules:
    """For scorers of traces whose rules make no cycle."""

    def __init__(self, scorers: Iterable[ScorerInfo]) -> None:
        infos = {info.name: info for info in scorers}
        self._live = infos.keys()
        self._rules = {name: compile_rule(info.also_when) for name, info in infos.items() if info.also_when}
        needs = {name: sorted(rule.feedback_names) for name, rule in self._rules.items()}
        self._named = {name for names in needs.values() for name in names}
        self.human_names = frozenset(name for rule in self._rules.values() for name in rule.human_names)
        self.after_feedback: set[str] = set()  # the scorers that a person's feedback may start
        # Whether a rule names a result that is no scorer's own, which any scorer may then return
        self.is_open_ended = not self._named.issubset(infos)
        order, open_ended = [], set[str]()
        for name in filter(infos.__contains__, TopologicalSorter(dict.fromkeys(infos, ()) | needs).static_order()):
            order.append(infos[name])
            if rule := self._rules.get(name):
                if rule.human_names or rule.feedback_names & self.after_feedback:
                    self.after_feedback.add(name)
                if rule.feedback_names - self._live or rule.feedback_names & open_ended:
                    open_ended.add(name)
        # Each comes after those that its rule names, and those that may wait for any scorer come last.
        self.order = sorted(order, key=lambda info: info.name in open_ended)

    def values_in(self, results: Iterable[Result]) -> dict[str, list[Any]]:
        """The values that rules ask for."""
        return values_on_root(results, self._named) if self._named else {}

    def decide(
        self, scorer: str, reading: Reading, values: Mapping[str, Any], human: Values, owing: Collection[str]
    ) -> bool | None:
        """None while the answer depends on the scorers that are `owing`: that may still give a result."""
        rule = self._rules[scorer]
        pending = [
            name
            for name in rule.feedback_names
            if (name in owing if name in self._live else owing and name not in values)
        ]
        decide = partial(rule.decide, reading, values, human, pending)
        try:
            return within(_PATTERN_SECONDS, decide) if has_pattern(rule.text) else decide()
        except Overrun:
            report_slow_rule(scorer)
            return False


def values_on_root(results: Iterable[Result], wanted: Collection[str]) -> dict[str, list[Any]]:
    """What a rule sees of each `wanted` name: its roll-up on the root."""
    values: dict[str, list[Any]] = {}
    for result in results:
        if names := [name for name, _ in result.values if name in wanted]:
            on_root = decode_pairs(SpanPairs.FromString(result.additions[ROOT]).attributes)
            values |= {name: [on_root[key]] for name in names if (key := keys.EVAL_PREFIX + name) in on_root}
    return values


def report_slow_rule(scorer: str) -> None:
    message = "The also_when or the filter of %s takes too long on some traces, which it passes over. Simplify RLIKE."
    warn_rarely(("slow rule", scorer), message, scorer)
