"""Results as Markdown tables."""

from collections.abc import Iterable, Sequence

from benchmarks.results import Results
from benchmarks.subjects import US

SPEED = "spans_per_cpu_second"
RELAY = "relay/rag-512-grpc"
_DURABLE = "Go Collector, file queue"
# The work, where its figure is, our subject, the peer, and the least ratio that meets the target.
_TARGETS = [
    ("Durable pass-through", RELAY, SPEED, US, _DURABLE, 2),
    ("Durable pass-through", RELAY, SPEED, US, f"{_DURABLE}, tuned", 2),
    ("Durable pass-through", RELAY, SPEED, US, "Rotel", 2),
    ("Durable pass-through", RELAY, SPEED, US, "Go Collector, memory queue", 0.5),
    ("Three scorers on every trace", "scored", SPEED, US, "MLflow", 15),
    ("Three scorers on every trace", "scored", SPEED, US, "Go Collector, grouping", 1),
    ("Three scorers, 5% of traces GenAI", "mixed", SPEED, US, _DURABLE, 1),
    ("Pass-through of small spans as JSON", "relay/small-512-json", SPEED, US, _DURABLE, 1),
    ("20 scorers at 1%", "sampled", SPEED, US, _DURABLE, 1),
    ("20 scorers at 1%, redacting", "sampled", SPEED, f"{US}, redacting", _DURABLE, 0.25),
    ("Eight judges on a trace, ms of CPU", "judges", "cpu_ms", US, "MLflow", 4),
    ("Eight judges on a trace, uncacheable characters", "judges", "uncached_characters", US, "MLflow", 2),
    ("Idle memory, MB", "scored", "idle_mb", US, "MLflow", 10),
    ("Start-up, s", "scored", "ready_seconds", US, "MLflow", 10),
    ("Installed size, MB", "size", "installed_mb", US, "MLflow", 4),
]
# Figures with a ceiling instead of a peer.
_CEILINGS = [
    ("Root's arrival to score at half of peak load, p50, s", "latency", "p50_seconds", None),
    ("Root's arrival to score at half of peak load, p99, s", "latency", "p99_seconds", 8),
    ("Memory that the open sessions add, MB", "sessions", "added_mb", 100),
    ("Idle memory with three scorers, MB", "scored", "idle_mb", 200),
    ("Start-up with three scorers, s", "scored", "ready_seconds", 1.5),
    ("`import tracegrade`, s", "import", "import_seconds", 0.3),
]


def number(value: float) -> str:
    """To three significant digits."""
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def _spread(results: Results, cell: str, subject: str, figure: str) -> str:
    values, median = results.values(cell, subject, figure), results.median(cell, subject, figure)
    if median is None:
        return ""
    return number(median) + (f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else "")


def _table(title: str, head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([f"### {title}\n", f"| {' | '.join(head)} |", "|---" * len(head) + "|", *lines]) if lines else ""


def _targets(results: Results) -> Iterable[Sequence[str]]:
    for work, cell, figure, us, peer, target in _TARGETS:
        ours, theirs = results.median(cell, us, figure), results.median(cell, peer, figure)
        if ours and theirs:
            ratio, less = (ours / theirs, "") if figure == SPEED else (theirs / ours, " less")
            goal = f"{target}x{'' if ratio >= target else ', **missed**'}"
            yield work, peer, number(ours), number(theirs), f"{number(ratio)}x{less}", goal


def _ceilings(results: Results) -> Iterable[Sequence[str]]:
    for what, cell, figure, ceiling in _CEILINGS:
        if (ours := results.median(cell, US, figure)) is not None:
            goal = f"under {ceiling}{'' if ours < ceiling else ', **missed**'}" if ceiling else ""
            if cell == "sessions":
                what = what.replace("the", number(results.median(cell, US, "spans") or 0))
            yield what, _spread(results, cell, US, figure), goal
    one, two = (results.median("scaling", f"{US}, {each}", "spans_per_second") for each in ("1 worker", "2 workers"))
    if one and two:
        yield "Throughput of a CPU-heavy scorer, two workers against one", f"{number(two / one)}x", ""


def _cells(results: Results) -> Iterable[Sequence[str]]:
    for cell, subjects in results.cells.items():
        ours = results.median(cell, US, SPEED)
        for subject in subjects:
            if theirs := results.median(cell, subject, SPEED):
                ratio = f"{number(ours / theirs)}x" if ours and not subject.startswith(US) else ""
                wall, peak = (number(results.median(cell, subject, f) or 0) for f in ("spans_per_second", "peak_mb"))
                yield cell, subject, _spread(results, cell, subject, SPEED), ratio, wall, peak


def _failures(results: Results) -> Iterable[Sequence[str]]:
    for cell, subjects in results.cells.items():
        for subject, runs in subjects.items():
            if causes := [run["failed"] for run in runs if "failed" in run]:
                yield cell, subject, f"{len(causes)} of {len(runs)}", " ".join(causes[0].replace("|", "/").split())


def markdown(results: Results) -> str:
    parts = [
        f"{results.machine}. Medians, with the lowest and highest run in brackets. "
        "Figures with no unit are spans per CPU-second.",
        _table("Against the peers", ["Work", "Peer", US, "Peer's", "Ratio", "Target"], _targets(results)),
        _table("On its own", ["Figure", US, "Target"], _ceilings(results)),
        _table(
            "Every cell",
            ["Cell", "Subject", "Spans per CPU-second", f"{US}'s ratio", "Spans a second", "Peak MB"],
            _cells(results),
        ),
        _table("Runs that did not count", ["Cell", "Subject", "Runs", "Cause"], _failures(results)),
    ]
    return "\n\n".join(part for part in parts if part)
