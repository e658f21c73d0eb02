"""The report as one HTML page."""

from pathlib import Path

from tracegrade.evaluation.jaeger import Jaeger
from tracegrade.evaluation.report.shell import assemble
from tracegrade.evaluation.runs.store import write_file
from tracegrade_collector.report.rates import Json


def write_page(document: Json, path: Path, jaeger: Jaeger | None) -> Path:
    """With a Jaeger, trace ids are links into it."""
    return write_file(path, [assemble(__package__, document | {"jaeger": jaeger and jaeger.url}).encode()])
