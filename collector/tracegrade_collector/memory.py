"""The one place that divides `TRACEGRADE_MEMORY_MB`."""

from typing import NamedTuple


class MemoryBudget(NamedTuple):
    """Bytes for each use. The shares leave an eighth for the export queues and fresh records, whose sizes are fixed."""

    open_traces: float  # ordinary spans may use what these leave. They may overshoot by a tenth
    slow_calls: float  # traces that wait for slow scorers
    requests: float  # that are being received
    closed_traces: float
    sessions: float  # that are being scored
    unsampled_ids: float
    worker_queue: float  # traces that wait for quick scorers

    @classmethod
    def of(cls, total: float) -> "MemoryBudget":
        return cls(
            open_traces=0.40 * total,
            slow_calls=0.16 * total,
            requests=0.125 * total,
            closed_traces=0.09 * total,
            sessions=0.03 * total,
            unsampled_ids=0.02 * total,
            worker_queue=0.008 * total,
        )
