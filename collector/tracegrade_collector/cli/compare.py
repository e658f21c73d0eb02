"""`tracegrade compare`"""

from typing import Any

import click

from tracegrade.evaluation import load_run
from tracegrade_collector.cli._evaluation import EXIT_STATUSES, Review, comparison_options, run_options


@click.command("compare", epilog=EXIT_STATUSES)
@click.argument("candidate")
@click.argument("baseline")
@comparison_options
@run_options
def command(candidate: str, baseline: str, **options: Any) -> None:
    """Compare two evaluation runs, row by row.

    CANDIDATE is the new run and BASELINE the old one, as in compare_evaluations(). Each is a run's id or its first
    characters, a run's name, `latest`, or a saved file.
    """
    review = Review(**options)
    result = load_run(candidate)
    comparison = review.compare(result, load_run(baseline))
    review.finish(result, comparison, review.gates(result, comparison))
