"""The traces behind results. The store has only their ids, so they come from Jaeger or from files."""

from collections.abc import Callable, Iterable
from pathlib import Path

from tracegrade.errors import ConfigError
from tracegrade.evaluation import jaeger
from tracegrade.evaluation.runs.records import encode
from tracegrade.evaluation.runs.store import write_file
from tracegrade.traces import Trace, read_traces

Source = Callable[[str], Trace | None]  # from a trace's id in hex


def source_of(jaeger_url: str | None, files: Path | None) -> Source:
    if files:
        return {trace.trace_id: trace for trace in read_traces(files)}.get
    if server := jaeger.configured(jaeger_url):
        return server.trace
    raise ConfigError(
        f"Results hold no prompts or answers, so the traces must be fetched. Give --jaeger URL (or set "
        f"{jaeger.URL_VARIABLE}), or --traces with a file or folder of them."
    )


def save_dataset(path: Path, trace_ids: Iterable[str], source: Source, most: int) -> tuple[int, int]:
    """Write the first traces that the source has, as rows for `evaluate()`. Gives how many it had, and lacked."""
    lines: list[bytes] = []
    missing = 0
    for trace_id in trace_ids:
        if trace := source(trace_id):
            lines.append(encode({"inputs": trace.inputs, "outputs": trace.outputs, "trace": trace.to_dict()}) + b"\n")
        else:
            missing += 1
        if len(lines) == most:
            break
    if not lines:
        raise ConfigError(
            f"None of the {missing:,} traces was found. They may have expired there, or be in another place."
        )
    write_file(path, lines)
    return len(lines), missing
