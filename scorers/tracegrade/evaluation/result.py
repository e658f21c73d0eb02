"""`EvaluationResult`: a view of one stored run."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tracegrade.evaluation.analysis import gates
from tracegrade.evaluation.analysis.gates import Gate
from tracegrade.evaluation.analysis.metrics import Tally
from tracegrade.evaluation.runs.records import Row, Run
from tracegrade.evaluation.runs.restore import restored
from tracegrade.evaluation.runs.store import RunFile, RunStore, write_file
from tracegrade.evaluation.runs.table import result_table
from tracegrade.traces import Trace


class EvaluationResult:
    """What `evaluate()` and `load_run()` give. Rows are read from the store when they are asked for."""

    def __init__(self, run: Run, source: RunStore | RunFile) -> None:
        self.run = run
        self.run_id = run.run_id
        self._source = source

    @property
    def interrupted(self) -> bool:
        """Whether the run stopped before its last row. It holds the rows that were finished."""
        return self.run.status != "finished"

    @cached_property
    def tally(self) -> Tally:
        return Tally(self.run.scorers, self.rows())

    @property
    def metrics(self) -> dict[str, Any]:
        return self.tally.metrics({}) if self.run.metrics is None else self.run.metrics

    @property
    def counts(self) -> dict[str, dict[str, int]]:
        """For each scorer, how many of its calls were `scored`, `skipped` and `errors`."""
        return {
            scorer: {"scored": calls.scored, "skipped": calls.skips.total(), "errors": calls.errors.total()}
            for scorer, calls in self.tally.calls.items()
        }

    @property
    def confidence_intervals(self) -> dict[str, tuple[float, float]]:
        """The 95% interval of each mean, under its key in `metrics`."""
        intervals = {f"{name}/mean": series.interval() for name, series in self.tally.series.items()}
        return {key: interval for key, interval in intervals.items() if interval and key in self.metrics}

    def gates(self, criteria: str | None = None, *, max_error_rate: float | None = None) -> list[Gate]:
        """Check these criteria, by default the run's own. A run that stopped early or whose app failed adds a gate."""
        limit = self.run.max_error_rate if max_error_rate is None else max_error_rate
        parsed = gates.parse_criteria(self.run.criteria if criteria is None else criteria, self.run.scorers)
        return gates.run_gates(self.run, self.tally) + [each.check(self.run, self.tally, limit) for each in parsed]

    @property
    def passed(self) -> bool:
        return not self.reason

    @property
    def reason(self) -> str:
        failures = [str(gate) for gate in self.gates() if gate.status]
        failures += gates.row_failures(self.tally, gates.parse_criteria(self.run.criteria, self.run.scorers))
        return "\n".join(failures)

    def assert_passed(self) -> None:
        """Raise `AssertionError`, with the reason and the worst rows, unless the run has `passed`."""
        __tracebackhide__ = True  # pytest then shows the caller's line
        if not self.passed:
            from tracegrade.evaluation.report.failure import explained

            raise AssertionError(explained(self))

    def rows(self, *, spans: bool = False) -> Iterator[Row]:
        return self._source.rows(self.run_id, spans=spans)

    def traces(self, *, marked: bool = False) -> Iterator[tuple[Row, Trace]]:
        """Each row and its trace, with every assessment and label on it."""
        labels = self._source.labels()
        for row in self.rows(spans=True):
            yield row, restored([(self.run_id, row)], labels.get(row.trace_id, ()), marked=marked)

    @cached_property
    def result_df(self) -> Any:
        """One row for each row of the data, in order."""
        return result_table(self.traces())

    @property
    def tables(self) -> dict[str, Any]:
        return {"eval_results": self.result_df}

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the whole run as one file, which serves wherever a run id does."""
        labels = self._source.labels()
        own = {row.trace_id: labels[row.trace_id] for row in self.rows() if row.trace_id in labels} if labels else {}
        return write_file(Path(path), RunFile.lines(self.run, self.tally.rows, self.rows(spans=True), own))

    def copy_to(self, store: RunStore) -> None:
        store.save(self.run, self.rows(spans=True))
        store.add_labels(label for labels in self._source.labels().values() for label in labels)

    def save_report(self, path: str | os.PathLike[str], *, checked: Sequence[Gate] = ()) -> Path:
        """Write the run as one HTML page that needs no network. `checked` are gates to show on it."""
        from tracegrade.evaluation.report.page import render

        return write_file(Path(path), [render(self, None, checked).encode()])

    def __repr__(self) -> str:
        metrics = "".join(f"\n    {key}: {value:.4g}" for key, value in self.metrics.items())
        return f"EvaluationResult(\n  run_id: {self.run_id}\n  metrics:{metrics or ' none'}\n)"


RunReference = str | os.PathLike[str] | EvaluationResult


def load_run(run: RunReference) -> EvaluationResult:
    """A run by its id or the start of it, by its name, as `latest`, or from the file that it was saved to."""
    if isinstance(run, EvaluationResult):
        return run
    if not isinstance(run, str) or os.path.isfile(run):
        file = RunFile(Path(run))
        return EvaluationResult(file.run, file)
    store = RunStore()
    return EvaluationResult(store.find(run), store)


def list_runs(experiment: str | None = None) -> list[EvaluationResult]:
    """The stored runs, newest first."""
    store = RunStore()
    return [EvaluationResult(run, store) for run in store.runs() if experiment in (None, run.experiment)]
