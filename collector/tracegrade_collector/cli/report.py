"""`tracegrade report`"""

import csv
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import click

from tracegrade.errors import ConfigError
from tracegrade.evaluation import jaeger
from tracegrade.evaluation.report.display import counted
from tracegrade.evaluation.runs.records import encode
from tracegrade.evaluation.search import period_of
from tracegrade.text import console
from tracegrade_collector.cli._evaluation import FILE, note
from tracegrade_collector.report import terminal
from tracegrade_collector.report.canary import NOT_WORSE, UNDECIDED, WORSE, Canary
from tracegrade_collector.report.document import Report
from tracegrade_collector.report.page import write_page
from tracegrade_collector.report.traces import Source, save_dataset, source_of
from tracegrade_collector.settings import load_settings

T = TypeVar("T")
_STATUSES = {NOT_WORSE: 0, WORSE: 1, UNDECIDED: 3}
_PLACE = click.IntRange(1)


@click.command(
    "report",
    epilog="Exit status: 2 for a mistake in the set-up. With --compare, 1 if the candidate is worse on any scorer, "
    "and 3 if there is too little to tell. Otherwise 0.",
)
@click.option("--service", help="Only the traces with this service.name.")
@click.option("--since", default="7d", show_default=True, help="An age such as 90m or 12h, or a date.")
@click.option("--until", help="Likewise. By default, now.")
@click.option("--scorer", "scorers", multiple=True, metavar="NAME", help="Only this scorer. Can be repeated.")
@click.option("--by", multiple=True, metavar="KEY", help="Also give the rate for each value of this key.")
@click.option("--compare", metavar="KEY=NEW,OLD", help="Decide whether NEW is worse, as in service.version=2.0,1.0.")
@click.option(
    "--margin",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=Canary._field_defaults["margin"],
    show_default=True,
    help="With --compare: the drop in a pass rate that the traffic must be enough to rule out.",
)
@click.option("--html", type=FILE, help="Write the report to this file, with charts.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of text.")
@click.option("--jaeger", "jaeger_url", metavar="URL", help="Jaeger's UI, for the page's links and for --save.")
@click.option("--save", type=FILE, help="Write the newest failures to this .jsonl file, as data for evaluate().")
@click.option("--slice", "slice_place", type=_PLACE, metavar="N", help="With --save: only those in this slice.")
@click.option("--cause", "cause_place", type=_PLACE, metavar="N", help="With --save: only those with this cause.")
@click.option("--count", type=_PLACE, default=50, metavar="N", show_default=True, help="With --save: how many.")
@click.option(
    "--traces", type=click.Path(exists=True, path_type=Path), help="With --save: a file or folder in place of Jaeger."
)
def command(
    service: str | None,
    since: str,
    until: str | None,
    scorers: tuple[str, ...],
    by: tuple[str, ...],
    compare: str | None,
    margin: float,
    html: Path | None,
    as_json: bool,
    jaeger_url: str | None,
    save: Path | None,
    slice_place: int | None,
    cause_place: int | None,
    count: int,
    traces: Path | None,
) -> None:
    """Show how good live traffic is, for whom it is bad, and why.

    It reads the results that the collector keeps, given the same TRACEGRADE_DATA_DIR or Kafka settings. The collector
    can keep running.
    """
    if not save and (slice_place or cause_place or traces):
        raise click.UsageError("--slice, --cause and --traces say what --save writes. Add --save FILE.")
    canary = None if compare is None else _canary(compare, margin)
    start, end = period_of(since, until)
    settings, server = load_settings(), jaeger.configured(jaeger_url)
    source = source_of(jaeger_url, traces) if save else None
    report = Report.read(settings, service, start, end, scorers)
    if not report.results:
        place = "Kafka" if settings.kafka_brokers else settings.data_dir
        note(
            f"{place} has no results{f' of the service {service}' if service else ''} in that time. Give the "
            "collector's TRACEGRADE_DATA_DIR or Kafka settings, or an earlier --since."
        )
    document = report.document(by, canary)
    if as_json:
        click.echo(encode(document))
    else:
        terminal.show(document, console())
    if html:
        note(f"Wrote the report to {write_page(document, html, server)}")
    if save and source:
        _save(report, save, source, slice_place, cause_place, count)
    if canary:
        sys.exit(_STATUSES[document["comparison"]["verdict"]])


def _canary(text: str, margin: float) -> Canary:
    key, _, listed = text.partition("=")
    values = [value.strip() for value in next(csv.reader([" ".join(listed.splitlines())]), [])]
    if not key or len(values) != 2 or not all(values) or values[0] == values[1]:
        raise click.UsageError("--compare takes a key and two different values, new first: service.version=2.0,1.0")
    return Canary(key.strip(), values[0], values[1], margin)


def _save(report: Report, path: Path, source: Source, slice_: int | None, cause: int | None, most: int) -> None:
    failing = {name: each for name, each in report.scorers.items() if each.failures({})}
    if not failing:
        raise ConfigError("The report has no failure to save.")
    if (slice_ or cause) and len(failing) > 1:
        raise ConfigError(f"Each scorer has its own slices and causes. Add --scorer with one of: {', '.join(failing)}.")
    rows: set[int] = set()
    about = ""
    for name, scorer in failing.items():
        where = {}
        if slice_:
            found = _nth(scorer.slices, slice_, "slice", name)
            where, about = found.where, f" in {found}"
        rows.update(scorer.failures(where))
        if cause:
            group = _nth(scorer.causes, cause, "cause", name)
            rows.intersection_update(group.members)
            about += f' like "{group.summary}"'
    if not rows:
        raise ConfigError(f"No failure is{about}.")
    trace_ids = dict.fromkeys(report.trace_ids(report.newest(rows, len(rows))))
    saved, missing = save_dataset(path, trace_ids, source, most)
    gone = f" {counted(missing, 'trace')} could not be found." if missing else ""
    note(f"Saved {saved:,} of {counted(len(trace_ids), 'failure')}{about} to {path}.{gone}")


def _nth(items: Sequence[T], place: int, kind: str, scorer: str) -> T:
    if place > len(items):
        raise ConfigError(f"{scorer} has {counted(len(items), kind)}, so there is no {kind} {place}.")
    return items[place - 1]
