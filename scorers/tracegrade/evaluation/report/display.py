"""What a run shows in a terminal or a notebook. Users' text goes through `plain`, so it stays text."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from tracegrade.evaluation.analysis.gates import Gate, GateStatus
from tracegrade.evaluation.analysis.metrics import Series
from tracegrade.evaluation.comparison import ComparisonResult
from tracegrade.evaluation.result import EvaluationResult
from tracegrade.evaluation.runs.records import text_of
from tracegrade.text import console, escaped

_GATE_STYLES = {GateStatus.PASSED: "green", GateStatus.FAILED: "bold red", GateStatus.UNDECIDED: "bold yellow"}
_WORSE_SHOWN = 10
_CATEGORIES_SHOWN = 12
_WIDE = 104  # columns that the whole comparison takes


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def plain(text: str, style: str = "", limit: int = 300) -> Text:
    line = " ".join(text[: limit * 4].split())
    return Text(escaped(line[:limit]) + ("..." if len(line) > limit else ""), style)


def say(out: Console, text: str, style: str = "", limit: int = 300, indent: str = "") -> None:
    out.print(Text(indent) + plain(text, style, limit), soft_wrap=True)


def table(*headings: str, left: int = 1) -> Table:
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        made.add_column(heading, justify="left" if index < left else "right", overflow="fold")
    return made


def number(value: float | None, sign: str = "") -> str:
    if value is None:
        return "-"
    if value == 0 or 0.01 <= abs(value) < 100:
        return f"{value:{sign}.3f}"
    return f"{value:{sign}.{5 if abs(value) > 1 else 2}g}"


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[int], None]]:
    out = console(stderr=True)
    if out.is_jupyter:  # rich's own needs ipywidgets there

        def draw(done: int) -> None:
            print(f"\rEvaluating {'━' * (40 * done // total):·<40} {done}/{total}", end="", flush=True)

        yield draw
        print()
        return
    columns = TextColumn("Evaluating"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    # Output is left alone, so that the application's prints and a debugger keep working.
    bar = Progress(*columns, console=out, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
    with bar:
        task = bar.add_task("", total=total)
        yield lambda done: bar.update(task, completed=done, refresh=True)


def show_run(result: EvaluationResult, out: Console) -> None:
    run, tally = result.run, result.tally
    rows = f"stopped after {tally.rows:,} of {run.size:,} rows" if result.interrupted else counted(tally.rows, "row")
    say(out, f"Run {run.run_id}{f' ({run.name})' if run.name else ''}: {rows} in {run.seconds:.1f} s", "bold")
    shown = table("metric", "mean", "95% interval", "scored", "failed", "skipped", "errors")
    for scorer, calls in tally.calls.items():
        for name in tally.names_of(scorer) or [scorer]:
            series = tally.series.get(name) or Series(scorer)
            interval = series.interval()
            shown.add_row(
                plain(name),
                number(series.aggregate("mean")),
                " to ".join(map(number, interval)) if interval else "-",
                f"{series.verdicts.total():,}",
                _count(series.verdicts[False], "red"),
                _count(calls.skips.total(), "yellow"),
                _count(calls.errors.total(), "red"),
            )
    out.print(shown)
    for name, series in tally.series.items():
        if counts := [f"{category} {count:,}" for category, count in series.category_counts()]:
            more = f", and {len(counts) - _CATEGORIES_SHOWN} more" if len(counts) > _CATEGORIES_SHOWN else ""
            say(out, f"{name}: {', '.join(counts[:_CATEGORIES_SHOWN])}{more}", limit=1200)
    for key, value in result.metrics.items():
        if not key.endswith(("/mean", "/skip_count", "error_count", "no_answer_count")) and "/count/" not in key:
            say(out, f"{key}: {number(value)}")
    for failure, causes in (("No answer", tally.no_answers), ("predict_fn raised", tally.predict_errors)):
        for cause, count in causes.most_common(1):
            say(out, f"{failure} on {counted(causes.total(), 'row')}; {count:,} x {cause}", "red")
    for scorer, calls in tally.calls.items():
        for kind, causes, style in (("errors", calls.errors, "red"), ("skips", calls.skips, "yellow")):
            for cause, count in causes.most_common(1):
                say(out, f"{scorer} {kind}: {count:,} x {cause}", style)
    if tally.model_calls:
        tokens = f"{tally.input_tokens:,} tokens in, {tally.output_tokens:,} out"
        say(out, f"Judges made {counted(tally.model_calls, 'model call')}: {tokens}", "dim")


def _count(count: int, style: str) -> Text:
    return Text(f"{count:,}", style if count else "dim")


def show_gates(gates: Iterable[Gate], out: Console) -> None:
    for gate in gates:
        say(out, f"{gate.status.name} {gate.condition}: {gate.detail}", _GATE_STYLES[gate.status], 600)


def pairing_notes(comparison: ComparisonResult) -> list[str]:
    """What the comparison leaves out."""
    left_out = {
        "Rows only in the baseline": len(comparison.unpaired_baseline_trace_ids),
        "Rows only in the candidate": len(comparison.unpaired_candidate_trace_ids),
        "Metrics only in the baseline": ", ".join(comparison.only_in_baseline),
        "Metrics only in the candidate": ", ".join(comparison.only_in_candidate),
        "Rows on which the candidate's predict_fn raised": comparison.candidate.tally.predict_errors.total(),
        "Rows on which the candidate gave no answer": comparison.candidate.tally.no_answers.total(),
    }
    for name, metric in comparison.scorers.items():
        left_out[f"Rows left out of {name}, for an error or a missing value"] = metric.unscored
    return [f"{what}: {found}" for what, found in left_out.items() if found]


def show_comparison(comparison: ComparisonResult, out: Console) -> None:
    candidate, baseline = comparison.candidate.run.label, comparison.baseline.run.label
    say(out, f"Candidate {candidate} against baseline {baseline}: {len(comparison.pairs):,} paired rows", "bold")
    level = comparison.confidence_level
    headings = ["metric", "baseline", "candidate", "change", f"{level * 100:g}% interval", "p", "worse", "verdict"]
    left_out = ("baseline", "candidate", "worse") if out.width < _WIDE else ()
    shown = table(*(heading for heading in headings if heading not in left_out))
    worse: dict[int, list[str]] = {}
    for name, metric in comparison.scorers.items():
        before, after = metric.means or (None, None)
        verdict, doubt = metric.verdict(1 - level), "?" if metric.is_in_doubt else ""
        cells: tuple[str | Text, ...] = (
            plain(name if metric.greater_is_better else f"{name} (lower is better{doubt})"),
            number(before),
            number(after),
            number(metric.means and metric.means[1] - metric.means[0], "+"),
            "-" if metric.diff is None else f"{number(metric.ci_low, '+')} to {number(metric.ci_high, '+')}",
            "-" if metric.p_value is None else f"{metric.p_value:.2g}",
            _count(len(metric.worse), "red"),
            Text(verdict, {"better": "green", "worse": "bold red"}.get(verdict, "dim")),
        )
        shown.add_row(*(cell for heading, cell in zip(headings, cells, strict=True) if heading not in left_out))
        for change in metric.worse:
            worse.setdefault(change.row, []).append(f"{name} {change.baseline} -> {change.candidate}")
    out.print(shown)
    for note in pairing_notes(comparison):
        say(out, note, "yellow")
    if worse:
        say(out, f"Rows that got worse: {len(worse):,}", "bold")
        listed = set(sorted(worse, key=lambda row: (-len(worse[row]), row))[:_WORSE_SHOWN])
        for row in comparison.candidate.rows():
            if row.position + 1 in listed:
                what = f"row {row.position + 1}, {plain(text_of(row.inputs), limit=70)}"
                say(out, f"{what}: {row.failure or '; '.join(worse[row.position + 1])}", indent="  ")
        if len(worse) > len(listed):
            say(out, f"and {len(worse) - len(listed):,} more, which --html shows", indent="  ")
