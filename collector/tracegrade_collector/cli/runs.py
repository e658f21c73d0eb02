"""`tracegrade runs`"""

from datetime import datetime
from pathlib import Path
from typing import Any

import click

from tracegrade.evaluation import list_runs, load_labels, load_run
from tracegrade.evaluation.report import display
from tracegrade.evaluation.runs.store import RunStore
from tracegrade.text import console
from tracegrade_collector.cli._evaluation import EXIT_STATUSES, FILE, Review, note, run_options, send


@click.group("runs")
def command() -> None:
    """List, show, save and export evaluation runs.

    A RUN is a run's id or its first characters, a run's name, `latest`, or a saved file.
    """


@command.command("list")
@click.option("--experiment", help="Only the runs of this experiment.")
def list_(experiment: str | None) -> None:
    """List the stored runs, newest first."""
    table = display.table("run", "name", "experiment", "started", "status", "scorers", "rows", left=6)
    for run in (result.run for result in list_runs(experiment)):
        started = f"{datetime.fromtimestamp(run.time_ms / 1000):%Y-%m-%d %H:%M}"
        cells = run.run_id[:8], run.name, run.experiment, started, run.status, ", ".join(run.scorers), f"{run.size:,}"
        table.add_row(*(display.plain(cell or "-", limit=60) for cell in cells))
    console().print(table if table.rows else "No runs yet. `tracegrade evaluate` makes one.")


@command.command(epilog=EXIT_STATUSES)
@click.argument("run")
@run_options
def show(run: str, **options: Any) -> None:
    """Show a run's metrics, check gates on it, or write its report."""
    review, result = Review(**options), load_run(run)
    gates = review.gates(result, None)
    if not review.as_json:
        display.show_run(result, console())
    review.finish(result, None, gates)


@command.command()
@click.argument("run")
@click.argument("file", type=FILE)
def save(run: str, file: Path) -> None:
    """Write a run as one file, such as a baseline for CI."""
    note(f"Saved the run to {load_run(run).save(file)}")


@command.command("import")
@click.argument("file", type=FILE)
def import_(file: Path) -> None:
    """Add a saved run to the stored ones, so that its traces take labels."""
    result = load_run(file)
    result.copy_to(RunStore())
    note(f"Imported run {result.run_id}")


@command.command()
@click.argument("run")
@click.option("--write-back", is_flag=True, help="Send only `evaluation` spans, for traces that the backend has.")
def export(run: str, write_back: bool) -> None:
    """Send a run to the backend of OTEL_EXPORTER_OTLP_ENDPOINT."""
    send(load_run(run), write_back=write_back)


@command.command()
@click.argument("file", type=FILE)
@click.option("--by", default="report", help="Who gave the labels. Each person's latest label counts.")
def label(file: Path, by: str) -> None:
    """Put the labels from a report's buttons on their traces."""
    note(f"Labelled {len(load_labels(file, source_id=by)):,} traces")


@command.command()
@click.argument("runs", nargs=-1, required=True)
def delete(runs: tuple[str, ...]) -> None:
    """Delete stored runs, with their traces and the labels on those."""
    store = RunStore()
    for run in [store.find(reference) for reference in runs]:
        store.delete(run.run_id)
        note(f"Deleted run {run.label}")
