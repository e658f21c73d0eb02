"""`tracegrade review`"""

import random
from pathlib import Path

import click

from tracegrade.evaluation.report.display import counted
from tracegrade.evaluation.result import EvaluationResult
from tracegrade.evaluation.runs.store import RunStore
from tracegrade.evaluation.search import period_of
from tracegrade_collector.cli._evaluation import FILE, note
from tracegrade_collector.report.drawing import draw_review
from tracegrade_collector.report.traces import source_of
from tracegrade_collector.results.access import read_results, write_results
from tracegrade_collector.settings import load_settings


@click.command("review")
@click.option("--service", required=True, help="The service.name of the traces.")
@click.option("--scorer", required=True, metavar="NAME", help="The scorer whose verdicts to check.")
@click.option("--count", type=click.IntRange(2, 2000), default=50, show_default=True, help="How many to draw.")
@click.option("--html", type=FILE, required=True, help="Write the page to this file.")
@click.option("--since", default="7d", show_default=True, help="An age such as 90m or 12h, or a date.")
@click.option("--until", help="Likewise. By default, now.")
@click.option("--jaeger", "jaeger_url", metavar="URL", help="Jaeger's UI.  [default: TRACEGRADE_JAEGER_URL]")
@click.option("--traces", type=click.Path(exists=True, path_type=Path), help="A file or folder in place of Jaeger.")
def command(
    service: str,
    scorer: str,
    count: int,
    html: Path,
    since: str,
    until: str | None,
    jaeger_url: str | None,
    traces: Path | None,
) -> None:
    """Label a random draw of live verdicts, to learn how far a judge can be believed.

    It calls no judge. The page shows each verdict only after your answer. Give it the collector's TRACEGRADE_DATA_DIR
    or Kafka settings.
    """
    start, end = period_of(since, until)
    settings, source = load_settings(), source_of(jaeger_url, traces)
    results = read_results(settings, service=service, since=start, until=end)
    draw, run, rows = draw_review(results, service, scorer, count, source, random.Random())
    store = RunStore()
    store.save(run, rows)
    try:
        EvaluationResult(run, store).save_report(html)
        write_results(settings, draws=[draw])
    except BaseException:
        store.delete(run.run_id)  # so that labels which could never count are refused
        raise
    # Nothing here may tell how many of them passed.
    note(f"Wrote {counted(len(rows), 'trace')} to {html}{'' if len(rows) == count else ', as no more were found'}.")
    if draw.missing:
        note(
            f"Warning: {counted(draw.missing, 'drawn trace')} could not be found, and others took their place. The "
            "corrected rate then holds only if the judge errs alike on the missing ones. Give a --since within the "
            "backend's retention, and check TRACEGRADE_KEEP_RATE."
        )
    if all(row.inputs is None and row.outputs is None for row in rows):
        note("Warning: these traces have no inputs or outputs. Under TRACEGRADE_STRIP_CONTENT, give --traces.")
    note(f"Answer them and download the labels. Then: tracegrade runs label labels-{run.run_id[:8]}.jsonl")
