"""Counts results for `/metrics`, and logs the ones that someone should fix."""

import math
from collections import Counter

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
    verdicts = [_verdict_of(metrics, call, service, trace_id) for call in result.each_call]
    stage = "skipped" if result.skip else "failed" if {"error", "skip"}.issuperset(verdicts) else "scored"
    if stage == "scored":
        metrics.time_to_score_seconds.observe((scorer,), seconds)
    if result.selected_by == "sample":
        counter, more = metrics.results, labels[1:]
        metrics.scorer_traces[scorer, stage] += 1
        _tally_values(metrics, result, labels)
    else:  # these traces were picked for looking bad, so they would bend every rate
        counter, more = metrics.targeted_results, (result.selected_by,)
    for verdict in verdicts:
        series = (scorer, service, verdict, *more)
        counter[series] += 1
        if verdict in ("fail", "error"):
            counter.examples[series] = trace_id.hex()
    _tally_calls(metrics, result)


def _verdict_of(metrics: Metrics, call: Result, service: str, trace_id: bytes) -> str:
    """A skip or an error is also counted by its reason."""
    scorer = call.scorer
    if call.skip:
        code, reason = call.skip
        metrics.skips[scorer, metrics.bounded("skip", code)] += 1
        if code == "content_not_captured":
            warn_rarely(("no content", service), "Scorers are skipped for %s: %s", service, reason, every=math.inf)
        return "skip"
    if call.error:
        code = metrics.bounded("error", call.error)
        metrics.errors[scorer, code] += 1
        # Its message may quote the trace, so that stays on the span.
        message = "Scorer %s failed with %s on trace %s. Its tracegrade.error attribute has the cause."
        warn_rarely(("failed", scorer, code), message, scorer, code, trace_id.hex())
        return "error"
    return _VERDICTS[call.passed]


def failures_per_call(metrics: Metrics) -> dict[tuple[str, ...], float]:
    """By scorer and way of choosing, since the start. Only verdicts count."""
    counts: Counter[tuple[str, str, str]] = Counter()
    for (scorer, _, verdict, *_), count in metrics.results.items():
        counts[scorer, "sample", verdict] += int(count)
    for (scorer, _, verdict, way), count in metrics.targeted_results.items():
        counts[scorer, way, verdict] += int(count)
    ways = {(scorer, way) for scorer, way, verdict in counts if verdict in ("pass", "fail")}
    return {way: counts[*way, "fail"] / (counts[*way, "fail"] + counts[*way, "pass"]) for way in sorted(ways)}


def _tally_values(metrics: Metrics, result: Result, labels: tuple[str, ...]) -> None:
    scorer, service = result.scorer, labels[0]
    for name, number in result.values:
        if number is not None:
            metrics.score.observe((_name_label(metrics, scorer, name), *labels), number)
    for name, category in result.categories:
        label = _name_label(metrics, scorer, name)
        # Each name has its own allowance, so that one scorer's free text cannot crowd out another's categories.
        metrics.categories[label, service, metrics.bounded(f"category of {label}", category), *labels[1:]] += 1


def _tally_calls(metrics: Metrics, result: Result) -> None:
    scorer = result.scorer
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
