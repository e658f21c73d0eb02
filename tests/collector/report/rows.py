"""Results to report on."""

import os
import time

from tracegrade_collector.results import Label, Row, Score, Verdict

NOW = time.time()


def row(*scores, where=None, hours_ago=1):
    return Row(os.urandom(16), NOW - 3600 * hours_ago, {"service.name": "shop"} | (where or {}), list(scores))


def judged(passed, failed, where=None, *, hours_ago=1, name="good", also=(), **fields):
    verdicts = [Verdict.PASSED] * passed + [Verdict.FAILED] * failed
    scores = (Score(name, each, **{"number": float(each is Verdict.PASSED)} | fields) for each in verdicts)
    return [row(score, *also, where=where, hours_ago=hours_ago) for score in scores]


def labelled(rows, name, value, at=NOW):
    return [Label(each.trace_id, name, value, b"", b"", at) for each in rows]
