"""Every cell of the benchmark: some traffic, and who takes it."""

import itertools
from dataclasses import dataclass

from benchmarks.subjects import GoCollector, Mlflow, Rotel, Subject, Tracegrade
from benchmarks.traffic import Traffic

_SETTLE = 0.5  # as the Go Collector's wait_duration
_DURABLE = GoCollector("file queue")
_HEADLINE = Traffic()
_UNKEPT = "keeping no results"  # as 0.1.0, which notes no roots either
# The rest of the grid runs with --all, or by name.
_USUAL = """rag-512-grpc rag-512-grpc-gzip rag-512-http rag-512-http-gzip rag-512-json rag-512-json-gzip
    rag-1-grpc rag-1-http rag-1-json small-512-grpc small-512-json small-512-json-gzip
    agent-512-grpc agent-512-http-gzip"""


@dataclass(frozen=True)
class Cell:
    name: str
    traffic: Traffic
    spans: int  # at --size 1
    subjects: tuple[Subject, ...]
    seconds: float = 1.5  # after which senders stop, so that a slow subject gets less of the same traffic
    usual: bool = True
    once: bool = False  # only in the first round


def _relay(traffic: Traffic) -> Cell:
    subjects = Tracegrade(), _DURABLE, Rotel()
    if traffic == _HEADLINE:
        more = GoCollector("file queue, tuned", tuned=True), GoCollector("memory queue", "otelcol-memory.yaml")
        unkept = Tracegrade(_UNKEPT, results_days=0)
        return Cell(f"relay/{traffic}", traffic, 200_000, (*subjects, *more, unkept), seconds=6)
    spans = {"rag": 60_000, "small": 200_000, "agent": 5_000}[traffic.shape]
    if traffic.protocol == "json" or (traffic.gzip and traffic.protocol == "grpc"):
        spans //= 3
    if traffic.batch == 1:
        spans = min(spans, 3_000)
    return Cell(f"relay/{traffic}", traffic, spans, subjects, usual=str(traffic) in _USUAL.split())


def _three(label: str = "", **settings: object) -> Tracegrade:
    return Tracegrade(label, "three_scorers.py", results=3, **settings)


def _twenty(label: str = "", **settings: object) -> Tracegrade:
    return Tracegrade(label, "twenty_scorers.py", 0.01, 20, settle_seconds=_SETTLE, **settings)


def _heavy(label: str, workers: int) -> Tracegrade:
    # The whole burst waits for the scorer. The hold is long, so that on a slow machine none of it is shed.
    return Tracegrade(label, "heavy_scorer.py", results=1, workers=workers, settle_seconds=0, hold_seconds=600)


_GRID = itertools.product(("rag", "small", "agent"), (512, 1), ("grpc", "http", "json"), (False, True))
_REDACTING = _twenty("redacting", redact="email,phone,card,secret")
_GROUPING = GoCollector("grouping", "otelcol-group.yaml")
_SCORING = _three(settle_seconds=_SETTLE), _three(_UNKEPT, settle_seconds=_SETTLE, results_days=0)
SCORED = Cell("scored", _HEADLINE, 80_000, (*_SCORING, _GROUPING, Mlflow()), seconds=4)
LATENCY = Cell("latency", _HEADLINE, 0, (_three(),), seconds=10)
# With one worker, since a second one's memory is not the sessions'.
_KEEPING = Tracegrade("", "session_scorer.py", settle_seconds=0, workers=1)
SESSIONS = Cell("sessions", Traffic("turn"), 100_000, (_KEEPING,), seconds=600, once=True)
CELLS = [
    *(_relay(Traffic(*choice)) for choice in _GRID),
    SCORED,
    Cell("mixed", Traffic("mixed"), 200_000, (_three(), _DURABLE, Rotel()), seconds=4),
    Cell("sampled", _HEADLINE, 100_000, (_twenty(), _REDACTING, _DURABLE), seconds=3),
    LATENCY,
    Cell("scaling", _HEADLINE, 40_000, (_heavy("1 worker", 1), _heavy("2 workers", 2))),
    SESSIONS,
]
