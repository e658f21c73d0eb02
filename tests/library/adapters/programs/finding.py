"""What the programs beside it share. Each imports slow libraries once, and notes what its tests assert on."""

import json
import traceback
import warnings
from pathlib import Path

from tracegrade import ConfigError, evaluate

_found = {}


def finding(function):
    try:
        _found[function.__name__] = function()
    except Exception:
        _found[function.__name__] = traceback.format_exc()
    Path("findings.json").write_text(json.dumps(_found))


def graded(data, scorers, **options):
    """For each scorer, what came of each row: [value, passed], "error: ..." or "skip: ..."."""
    with warnings.catch_warnings(action="ignore"):
        result = evaluate(data, scorers, quiet=True, **options)
    table = {}
    for row in result.rows():
        assert row.predict_error is None, row.predict_error
        for grade in row.grades:
            if grade.skip:
                table.setdefault(grade.scorer, []).append(f"skip: {grade.skip}")
            for score in grade.scores:
                shown = f"error: {score.error.error_message}" if score.error else [score.value, score.passed]
                table.setdefault(score.name, []).append(shown)
    return table


def refusal(action):
    try:
        action()
    except ConfigError as error:
        return str(error)
