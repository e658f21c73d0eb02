"""Counts results for `/metrics`, and logs the ones that someone should fix."""

import math

from tracegrade.annotation import Result
from tracegrade_collector.telemetry.logs import warn_rarely
from tracegrade_collector.telemetry.metrics import Metrics
from tracegrade_collector.workers.protocol import TraceSummary

_VERDICTS = {True: "pass", False: "fail", None: "neutral"}


def labels_of(metrics: Metrics, summary: TraceSummary) -> tuple[str, ...]:
    """The service, then the user's own labels."""
    service = metrics.bounded("service", summary.service)
    if not metrics.extra_labels:
        return (service,)
    values = summary.labels or [""] * len(metrics.extra_labels)
    return service, *map(metrics.bounded, metrics.extra_labels, values)


def tally(metrics: Metrics, result: Result, labels: tuple[str, ...], trace_id: bytes, seconds: float) -> None:
    scorer, service = result.scorer, labels[0]
    if result.skip:
        stage, verdict, (code, reason) = "skipped", "skip", result.skip
        metrics.skips[scorer, metrics.bounded("skip", code)] += 1
        if code == "content_not_captured":
            warn_rarely(("no content", service), "Scorers are skipped for %s: %s", service, reason, every=math.inf)
    elif result.error:
        stage, verdict, code = "failed", "error", metrics.bounded("error", result.error)
        metrics.errors[scorer, code] += 1
        # Its message may quote the trace, so that stays on the span.
        message = "Scorer %s failed with %s on trace %s. Its tracegrade.error attribute has the cause."
        warn_rarely(("failed", scorer, code), message, scorer, code, trace_id.hex())
    else:
        stage, verdict = "scored", _VERDICTS[result.passed]
        metrics.time_to_score_seconds.observe((scorer,), seconds)
    metrics.scorer_traces[scorer, stage] += 1
    series = (scorer, service, verdict, *labels[1:])
    metrics.results[series] += 1
    if verdict in ("fail", "error"):
        metrics.results.examples[series] = trace_id.hex()
    for name, number in result.values:
        if number is not None:
            metrics.score.observe((_name_label(metrics, scorer, name), *labels), number)
    for name, category in result.categories:
        label = _name_label(metrics, scorer, name)
        # Each name has its own allowance, so that one scorer's free text cannot crowd out another's categories.
        metrics.categories[label, service, metrics.bounded(f"category of {label}", category), *labels[1:]] += 1
    for call in result.calls:
        model = metrics.bounded("judge", call.model)
        if not call.shared:
            metrics.judge_call_seconds.observe((model, "ok" if call.ok else "error"), call.seconds)
        for kind, tokens in (
            ("input", call.input_tokens),
            ("output", call.output_tokens),
            ("cached", call.cached_tokens),
        ):
            metrics.judge_tokens[scorer, model, kind] += tokens


def _name_label(metrics: Metrics, scorer: str, name: str) -> str:
    return name if name == scorer else metrics.bounded(f"name of {scorer}", name)
