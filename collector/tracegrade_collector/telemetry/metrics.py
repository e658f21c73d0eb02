"""What `/metrics` reports. Counting is a dict update; Prometheus' own objects are built only for a scrape."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

Labels = tuple[str, ...]
MAX_LABEL_VALUES = 100
_SECONDS = (0.1, 0.25, 0.5, 1, 2, 4, 6, 7, 8, 10, 15, 30, 60, 120, 300, 600)
_SCORES = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 2, 3, 4, 5, 10, 100, 1000, 10_000)


class Counter(defaultdict[Labels, float]):
    """A count for each combination of label values."""

    def __init__(self, description: str, *labels: str) -> None:
        super().__init__(float)
        self.description, self.labels = description, labels
        self.examples: dict[Labels, str] = {}  # the latest trace id

    def family(self, name: str) -> Any:
        from prometheus_client.core import CounterMetricFamily, Exemplar

        family = CounterMetricFamily(name, self.description, labels=self.labels)
        for labels, value in self.items():
            example = Exemplar({"trace_id": self.examples[labels]}, 1) if labels in self.examples else None
            family.add_metric(labels, value, exemplar=example)
        return family


class Histogram:
    """Counts by bucket, for each combination of label values."""

    def __init__(self, description: str, bounds: Sequence[float], *labels: str) -> None:
        self.description, self.labels, self._bounds = description, labels, bounds
        # One count a bucket, one for the rest, then the sum.
        self._series: dict[Labels, list[float]] = defaultdict(lambda: [0] * (len(bounds) + 2))

    def observe(self, labels: Labels, value: float) -> None:
        series = self._series[labels]
        series[bisect_left(self._bounds, value)] += 1
        series[-1] += value

    def family(self, name: str) -> Any:
        from prometheus_client.core import HistogramMetricFamily

        family = HistogramMetricFamily(name, self.description, labels=self.labels)
        bounds = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        for labels, series in self._series.items():
            family.add_metric(labels, list(zip(bounds, accumulate(series[:-1]), strict=True)), series[-1])
        return family


class Metrics:
    """Every metric. An attribute `x` is exposed as `tracegrade_x`."""

    def __init__(self, extra_labels: Sequence[str] = ()) -> None:
        extra = self.extra_labels = [label_name(label) for label in extra_labels]
        self.accepted = Counter("Spans, log records and metrics that were journaled.", "signal")
        self.rejected = Counter("Invalid items left out of a request that was otherwise accepted.", "signal")
        self.refused_requests = Counter("Requests refused whole.", "reason")
        self.exported = Counter("Items that the backend accepted.", "signal")
        self.export_failures = Counter("Export attempts that failed and will be repeated.", "signal")
        self.parked = Counter("Items that the backend refused for good, kept for `tracegrade resend`.", "signal")
        self.discarded = Counter("Items that were let go on purpose.", "signal", "reason")
        self.traces_seen = Counter("Traces that arrived.")
        self.traces_closed = Counter("Assembled traces, by why they closed.", "reason")
        self.scorer_traces = Counter(
            "Where a scorer's traces went: seen, then sampled_out, filtered, skipped, failed or scored.",
            "scorer",
            "stage",
        )
        self.results = Counter(
            "Calls in the random sample by verdict: pass, fail, neutral, error or skip.",
            "scorer",
            "service",
            "verdict",
            *extra,
        )
        self.targeted_results = Counter(
            "Calls that a rule or the suspect rate chose. They give no pass rate.",
            "scorer",
            "service",
            "verdict",
            "selected_by",
        )
        self.skips = Counter("Skips by reason.", "scorer", "reason")
        self.errors = Counter("Scorer errors by code.", "scorer", "reason")
        self.score = Histogram("Assessment values; yes, pass and true are 1.", _SCORES, "name", "service", *extra)
        distinct = ["attribute_category" if label == "category" else label for label in extra]
        self.categories = Counter("Assessments whose value is a category.", "name", "service", "category", *distinct)
        self.feedback = Counter("People's feedback. A repeat counts once.", "name", "service", "value")
        self.feedback_replaced = Counter("Feedback whose sender changed it later.", "name", "service", "value")
        self.feedback_outcomes = Counter("Where feedback was put, or why it was not.", "outcome")
        self.time_to_score_seconds = Histogram("From a trace's last span to a scorer's result.", _SECONDS, "scorer")
        self.judge_tokens = Counter("Tokens of model calls: input, output or cached.", "scorer", "model", "kind")
        self.judge_call_seconds = Histogram("Latency of model calls.", _SECONDS, "model", "status")
        self.worker_restarts = Counter("Workers that were lost.", "reason")
        self.reload_failures = Counter("Changes to scorers that could not be loaded.")
        self.damaged = Counter("Records, rows and files that were found damaged.", "store")
        self.sessions_lost = Counter("Sessions that can no longer be scored, because they lack a turn.", "reason")
        self.results_lost = Counter("Scored traces whose row the store of results could not take.")
        self.alert_posts = Counter("Posts to the alert webhook: delivered or failed.", "outcome")
        self.score_writes = Counter(
            "Scores for the score API: written, failed and to be repeated, or given up.",
            "outcome",
        )
        self.internal_errors = Counter("Errors in the collector's own code that it went on from.", "part")
        self.kafka_unkeyed_spans = Counter("Spans forwarded unscored, because their record was not keyed by trace id.")
        self._gauges: list[tuple[str, str, Labels, Callable[[], Any]]] = []
        self._values: dict[str, set[str]] = defaultdict(set)

    def gauge(self, name: str, description: str, read: Callable[[], float | Mapping[Any, float]], *labels: str) -> None:
        """With a label, `read` gives one number for each of its values. With several, one for each tuple of them."""
        self._gauges.append((name, description, labels, read))

    def bounded(self, label: str, value: str, limit: int = MAX_LABEL_VALUES) -> str:
        """Senders and scorers choose these values, so each label gets only so many."""
        seen = self._values[label]
        if value not in seen:
            if len(seen) >= limit or len(value) > 200:
                return "other"
            seen.add(value)
        return value

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import GaugeMetricFamily

        for name, metric in vars(self).items():
            if isinstance(metric, Counter | Histogram):
                yield metric.family(f"tracegrade_{name}")
        for name, description, labels, read in self._gauges:
            family = GaugeMetricFamily(f"tracegrade_{name}", description, labels=labels)
            for key, value in read().items() if labels else [("", read())]:
                family.add_metric(key if len(labels) > 1 else [key], value)
            yield family

    def render(self, accept: str) -> tuple[bytes, str]:
        """The page and its content type. Exemplars need the OpenMetrics format, which Prometheus asks for."""
        from prometheus_client import PROCESS_COLLECTOR, CollectorRegistry
        from prometheus_client.exposition import choose_encoder

        registry = CollectorRegistry()
        registry.register(self)  # type: ignore[arg-type,unused-ignore]
        registry.register(PROCESS_COLLECTOR)
        encode, content_type = choose_encoder(accept)
        return encode(registry), content_type


def label_name(attribute: str) -> str:
    name = re.sub(r"[^a-zA-Z0-9]+", "_", attribute).strip("_")
    taken = name in ("scorer", "service", "verdict", "name", "le") or not name[:1].isalpha()
    return f"attribute_{name}" if taken else name
