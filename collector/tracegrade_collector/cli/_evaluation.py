"""What `evaluate`, `compare` and `runs` share."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import click

from tracegrade.evaluation import ComparisonResult, EvaluationResult, compare_evaluations
from tracegrade.evaluation.analysis.gates import Gate, overall
from tracegrade.evaluation.report import display
from tracegrade.evaluation.runs.records import encode
from tracegrade.text import console

F = TypeVar("F", bound=Callable[..., Any])

INTERRUPTED = 130
EXIT_STATUSES = (
    "Exit status: 0 if every gate passed, 1 if one failed, 2 for a mistake in the set-up, 3 if a gate could not be "
    "decided because its scorer scored nothing, or broke or lacked data too often."
)
FILE = click.Path(dir_okay=False, path_type=Path)


def _options(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def add(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return add


run_options = _options(
    click.option("--require", multiple=True, metavar="CONDITION", help="A gate, such as 'safety>=0.99'."),
    click.option(
        "--max-error-rate",
        type=click.FloatRange(0, 1),
        default=0.05,
        show_default=True,
        help="The share of a scorer's rows that may go unseen before its gates are undecided.",
    ),
    click.option("--html", type=FILE, help="Write the report to this file."),
    click.option("--json", "as_json", is_flag=True, help="Print JSON in place of tables."),
)
comparison_options = _options(
    click.option("--no-worse", is_flag=True, help="A gate: no metric may drop below the baseline's."),
    click.option("--metric", "metrics", multiple=True, help="With --no-worse: check only this metric."),
    click.option("--tolerance", type=click.FloatRange(0), help="With --no-worse: the drop to allow."),
    click.option("--significant", is_flag=True, help="With --no-worse: count only drops with p < 0.05."),
    click.option("--lower-is-better", multiple=True, metavar="METRIC", help="A metric that should go down."),
    click.option("--higher-is-better", multiple=True, metavar="METRIC", help="A metric that should go up."),
)


@dataclass
class Review:
    """The values of the options above, and what they ask for."""

    require: tuple[str, ...]
    max_error_rate: float
    html: Path | None
    as_json: bool
    no_worse: bool = False
    metrics: tuple[str, ...] = ()
    tolerance: float | None = None
    significant: bool = False
    lower_is_better: tuple[str, ...] = ()
    higher_is_better: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.no_worse and (self.metrics or self.significant or self.tolerance is not None):
            raise click.UsageError("--metric, --tolerance and --significant tune the gate --no-worse. Add it.")
        if both := set(self.lower_is_better) & set(self.higher_is_better):
            raise click.UsageError(f"{min(both)} has both --lower-is-better and --higher-is-better. Remove one.")

    @property
    def criteria(self) -> str | None:
        return " AND ".join(self.require) if self.require else None

    def compare(self, candidate: EvaluationResult, baseline: EvaluationResult) -> ComparisonResult:
        directions = dict.fromkeys(self.lower_is_better, False) | dict.fromkeys(self.higher_is_better, True)
        return compare_evaluations(candidate, baseline, greater_is_better=directions)

    def gates(self, result: EvaluationResult, comparison: ComparisonResult | None) -> list[Gate]:
        gates = result.gates(self.criteria, max_error_rate=self.max_error_rate) if self.require else []
        if comparison and self.no_worse:
            alpha = 0.05 if self.significant else None
            gates += comparison.no_worse(
                self.metrics or None, tolerance=self.tolerance or 0, alpha=alpha, max_error_rate=self.max_error_rate
            )
        return list(dict.fromkeys(gates))

    def finish(self, result: EvaluationResult, comparison: ComparisonResult | None, gates: list[Gate]) -> NoReturn:
        """Show the comparison and the gates, and exit by them."""
        if self.as_json:
            click.echo(encode(_document(result, comparison, gates)))
        else:
            if comparison:
                display.show_comparison(comparison, console())
            display.show_gates(gates, console())
        if self.html:
            note(f"Wrote the report to {(comparison or result).save_report(self.html, checked=gates)}")
        sys.exit(int(overall(gates)))


def note(text: str) -> None:
    display.say(console(stderr=True), text, limit=1000)


def send(result: EvaluationResult, *, write_back: bool) -> None:
    from tracegrade.evaluation import export
    from tracegrade_collector.exporter.once import export_once

    if write_back:
        note(f"Wrote back {display.counted(export_once(export.evaluation_spans(result)), 'evaluation span')}")
    else:
        spans = export_once(export.whole_traces(result))
        note(f"Exported {spans:,} spans. Find them by the tag tracegrade.run_id={result.run_id}")


def _document(result: EvaluationResult, comparison: ComparisonResult | None, gates: list[Gate]) -> dict[str, Any]:
    document = {
        "run_id": result.run_id,
        "status": result.run.status,
        "rows": result.tally.rows,
        "metrics": result.metrics,
        "confidence_intervals": result.confidence_intervals,
        "counts": result.counts,
        "gates": [gate._asdict() | {"status": gate.status.name.lower()} for gate in gates],
    }
    if comparison:
        document["baseline_run_id"] = comparison.baseline_run_id
        document["comparison"] = {
            name: vars(metric) | {way: [row._asdict() for row in vars(metric)[way]] for way in ("worse", "better")}
            for name, metric in comparison.scorers.items()
        }
    return document
