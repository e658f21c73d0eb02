"""Where spans go when there is no backend: a readable view of each scored trace."""

import asyncio
import contextlib
from collections import Counter
from typing import Any

from opentelemetry.proto.trace.v1.trace_pb2 import Span
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from tracegrade import keys
from tracegrade.otlp.groups import split
from tracegrade.text import console
from tracegrade.traces import Trace, traces_from_groups
from tracegrade.traces.tree import plain, render

_COLOURS = {"fail": "red", "error": "yellow", "pending": "cyan", "pass": "green"}
_MARKS = (keys.EVENT.encode(), keys.VERDICT.encode(), keys.SKIPPED_PREFIX.encode())


class ConsoleTransport:
    """A `Transport` that prints."""

    def __init__(self) -> None:
        self._console = console()
        self._turn = asyncio.Lock()

    async def send(self, payload: bytes) -> tuple[int, str]:
        async with self._turn:
            await asyncio.to_thread(self._show, payload)  # a paused terminal must not stop the receiver
        return 0, ""

    async def close(self) -> None:
        pass

    def _show(self, payload: bytes) -> None:
        unscored: Counter[str] = Counter()
        with contextlib.suppress(OSError):
            for trace in traces_from_groups(split(payload)):
                spans = [span for _, group in trace.groups() for span in group]
                if marked := [Span.FromString(span) for span in spans if any(mark in span for mark in _MARKS)]:
                    self._show_scored(trace, marked)
                else:
                    unscored[trace.service or "an unnamed service"] += len(spans)
            for service, count in unscored.items():
                self._console.print(Text(f"{count} unscored span{'s' * (count > 1)} from {plain(service)}", "dim"))

    def _show_scored(self, trace: Trace, marked: list[Span]) -> None:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="bold", no_wrap=True)
        table.add_column(max_width=24)
        table.add_column(style="dim")
        overall = ""
        for span in marked:
            for event in span.events:
                if event.name == keys.EVENT:
                    table.add_row(*_row({pair.key: _value(pair.value) for pair in event.attributes}))
            for pair in span.attributes:
                if pair.key == keys.VERDICT:
                    overall = pair.value.string_value
                elif pair.key.startswith(keys.SKIPPED_PREFIX):
                    name = pair.key.removeprefix(keys.SKIPPED_PREFIX)
                    table.add_row(_text(name), Text("skipped", "dim"), _text(pair.value.string_value))
        late = "" if trace.data.spans else " (late results)"
        title = Text.assemble(
            _text(overall.upper() or "NO VERDICT", f"bold {_COLOURS.get(overall, '')}"), f" {trace.trace_id}{late}"
        )
        self._console.rule(title, align="left", style="dim")
        if trace.data.spans:
            self._console.print(render(trace))
        self._console.print(Padding(table, (1, 0), expand=False))


def _row(event: dict[str, Any]) -> list[Text]:
    name = _text(event.get(keys.NAME, ""))
    if keys.ERROR_TYPE in event:
        return [name, Text("error", "yellow"), _text(event.get(keys.ERROR_MESSAGE, event[keys.ERROR_TYPE]))]
    number = event.get(keys.VALUE)
    shown = event.get(keys.LABEL, event.get(keys.JSON_VALUE, f"{number:g}" if isinstance(number, float) else ""))
    colour = {1: "green", 0: "red"}.get(number, "") if keys.LABEL in event and number is not None else ""
    return [name, _text(shown, colour), _text(event.get(keys.EXPLANATION, ""))]


def _value(value: Any) -> Any:
    kind = value.WhichOneof("value")
    return getattr(value, kind) if kind in ("string_value", "double_value") else ""


def _text(value: Any, style: str = "") -> Text:
    return Text(plain(str(value))[:400], style)
