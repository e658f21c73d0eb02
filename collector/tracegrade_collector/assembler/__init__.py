"""Spans into traces. Nothing here does I/O or reads a clock: the time is an argument, and it is arrival time."""

from tracegrade_collector.assembler.assembler import Assembler
from tracegrade_collector.assembler.closed import Closed, ClosedTraces
from tracegrade_collector.assembler.trace import CloseReason, Item, LiveTrace, Place

__all__ = ["Assembler", "CloseReason", "Closed", "ClosedTraces", "Item", "LiveTrace", "Place"]
