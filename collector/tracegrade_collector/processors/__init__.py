"""The chain that a trace passes on its way out: score, hold, keep, annotate.

A trace passes the whole chain each time something happens to it: spans arrive, it closes, its results are in,
or a hold time is up. A processor looks at the trace, changes the fields that are its own, and returns at once.
One that needs time sets `trace.waiting`, and calls `resume(trace)` when it is ready.

To add one, write a class with `process`, and list it in `Chain`.
"""

from collections.abc import Callable
from typing import Protocol

from tracegrade_collector.assembler import LiveTrace

Resume = Callable[[LiveTrace], None]


class Processor(Protocol):
    def process(self, trace: LiveTrace) -> None: ...
