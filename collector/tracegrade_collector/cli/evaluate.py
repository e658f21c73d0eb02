"""`tracegrade evaluate`"""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from tracegrade.errors import ConfigError
from tracegrade.evaluation import evaluate, load_run, read_dataset, search_traces
from tracegrade.evaluation.analysis.gates import Gate, GateStatus
from tracegrade.evaluation.running import CONCURRENCY
from tracegrade.loading import load_scorers
from tracegrade.otlp.signals import Signal
from tracegrade.registry.user_code import explained
from tracegrade_collector.cli._evaluation import (
    EXIT_STATUSES,
    FILE,
    INTERRUPTED,
    Review,
    comparison_options,
    note,
    run_options,
    send,
)


@click.command("evaluate", epilog=EXIT_STATUSES)
@click.argument("file", type=click.Path(path_type=Path), required=False)
@click.option("--scorers", multiple=True, required=True, help="As in TRACEGRADE_SCORERS: safety,checks.py:word_count")
@click.option("--predict", metavar="FILE.py:NAME", help="The function that answers each row; also module:name.")
@click.option("--encoding", help="The encoding of FILE, if it is not Unicode.")
@click.option("--sheet", help="The sheet to read, if FILE is a workbook with several tables.")
@click.option("--service", help="Score this service's traces from Jaeger, in place of a FILE.")
@click.option(
    "--jaeger", "jaeger_url", metavar="URL", help="The address of Jaeger's UI.  [default: TRACEGRADE_JAEGER_URL]"
)
@click.option("--since", metavar="TIME", help="An age such as 7d, or a date and time.  [default: 1d]")
@click.option("--until", metavar="TIME", help="Likewise.  [default: now]")
@click.option("--tag", "tags", multiple=True, metavar="KEY=VALUE", help="Only traces with this tag: eval.safety=no")
@click.option("--filter", "filter_string", help="Only traces from Jaeger that match this filter string.")
@click.option(
    "--limit", "max_results", type=click.IntRange(1), help="At most this many traces from Jaeger, newest first."
)
@click.option("--only-missing", is_flag=True, help="Leave out a scorer where the trace has its result already.")
@click.option("--concurrency", type=click.IntRange(1), default=CONCURRENCY, show_default=True, help="Calls at once.")
@click.option("--name", help="A name by which to refer to the run.")
@click.option("--save", type=FILE, help="Also write the run to this file, such as a baseline for CI.")
@click.option("--export", is_flag=True, help="Send the scored traces to OTEL_EXPORTER_OTLP_ENDPOINT.")
@click.option("--write-back", is_flag=True, help="Send only `evaluation` spans, for traces that the backend has.")
@click.option("--baseline", metavar="RUN", help="Compare with this run or saved file.")
@comparison_options
@run_options
def command(
    file: Path | None,
    scorers: tuple[str, ...],
    predict: str | None,
    encoding: str | None,
    sheet: str | None,
    service: str | None,
    tags: tuple[str, ...],
    save: Path | None,
    export: bool,
    write_back: bool,
    baseline: str | None,
    **options: Any,
) -> None:
    """Score a data set, a trace file or traces from Jaeger.

    FILE is CSV, JSON, JSON Lines or .xlsx, an OTLP file or folder, or a download from Jaeger's UI.
    """
    search = {key: options.pop(key) for key in ("jaeger_url", "since", "until", "filter_string", "max_results")}
    running = {key: options.pop(key) for key in ("name", "concurrency", "only_missing")}
    review = Review(**options)
    running |= {"quality_criteria": review.criteria, "max_error_rate": review.max_error_rate, "quiet": review.as_json}
    searches = tags or any(search.values())
    compares = review.no_worse or review.lower_is_better or review.higher_is_better
    has_them = write_back or (service and not predict)
    mistakes = {
        "Give either a FILE or a --service.": (file is None) == (service is None),
        "--jaeger, --since, --until, --tag, --filter and --limit need --service.": file and searches,
        "Write a tag as KEY=VALUE, such as eval.safety=no.": any("=" not in tag for tag in tags),
        "--no-worse, --lower-is-better and --higher-is-better need a --baseline.": compares and not baseline,
        "--predict makes new traces, so there is nothing to write back to. Use --export.": predict and write_back,
        "The backend has these traces, and would show each span twice. Use --write-back alone.": export and has_them,
    }
    for message, made in mistakes.items():
        if made:
            raise click.UsageError(message)
    if export or write_back:
        from tracegrade_collector.exporter.destination import required_destination

        required_destination(Signal.TRACES)  # before anything is paid for
        os.environ["OTEL_TRACES_EXPORTER"] = "none"  # the spans of --predict go out once, with their results
    earlier = load_run(baseline) if baseline else None
    # What users' code prints must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr if review.as_json else sys.stdout), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")  # without our source line
        loaded = load_scorers(",".join(scorers))
        predict_fn = _function(predict) if predict else None
        if file:
            data = read_dataset(file, encoding=encoding, predict_fn=predict_fn, sheet=sheet)
            if write_back and all(isinstance(row, dict) and "trace" not in row for row in data):
                raise ConfigError(f"{file} holds no traces, so there is nothing to write back to. Use --export.")
        else:
            wanted_tags = dict(tag.split("=", 1) for tag in tags)
            data = search_traces(service=service, tags=wanted_tags, return_type="list", **search)
            if not data:
                raise ConfigError(f"No trace of {service!r} matches. Try a longer --since, or fewer tags.")
        result = evaluate(data, loaded, predict_fn, **running)
    if result.interrupted:
        note(f"Kept the finished rows as run {result.run_id}")
        sys.exit(INTERRUPTED)
    if save:
        note(f"Saved the run to {result.save(save)}")
    if export or write_back:
        send(result, write_back=write_back)
    comparison = review.compare(result, earlier) if earlier else None
    gates = review.gates(result, comparison)
    nothing_was_missing = running["only_missing"] and not any(calls.errors for calls in result.tally.calls.values())
    if not (gates or result.tally.series or nothing_was_missing):
        gates.append(Gate("the run", GateStatus.UNDECIDED, "no scorer gave a value"))
    review.finish(result, comparison, gates)


def _function(reference: str) -> Callable[..., Any]:
    place, _, name = reference.rpartition(":")
    if not place or not name.isidentifier():
        raise ConfigError(f"--predict is {reference!r}. Give a file or a module, and a function in it: app.py:answer")
    folder, module = os.path.split(place.removesuffix(".py")) if place.endswith(".py") else ("", place)
    if place.endswith(".py") and not os.path.isfile(place):
        raise ConfigError(f"There is no file {place}, which --predict names.")
    sys.path.insert(0, os.path.abspath(folder))
    try:
        function: Callable[..., Any] | None = getattr(import_module(module), name, None)
    except (Exception, SystemExit) as error:
        raise explained(error, place) from None
    if function is None or not callable(function):
        raise ConfigError(f"{place} has no function named {name!r}.")
    return function
