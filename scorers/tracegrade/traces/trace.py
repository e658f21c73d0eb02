"""One trace, with the same surface whichever library produced it."""

import os
import re
import time
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from google.protobuf.message import DecodeError

from tracegrade import keys
from tracegrade.assessments import Assessment, Expectation, Feedback
from tracegrade.errors import ConfigError, Skip
from tracegrade.otlp.groups import Group, Origin
from tracegrade.otlp.views_pb2 import LogHead, SpanHead
from tracegrade.text import as_text, bare_trace_id, to_json
from tracegrade.traces.dialects import declared, label_keys, mlflow
from tracegrade.traces.documents import Document
from tracegrade.traces.formats import stored
from tracegrade.traces.formats.encoding import encode_origin, encode_span
from tracegrade.traces.graph import SpanGraph
from tracegrade.traces.info import TRACE_NAME, TraceData, TraceInfo
from tracegrade.traces.lazy import lazy
from tracegrade.traces.messages import Message, ToolCall
from tracegrade.traces.reading import missing, recorded, tools
from tracegrade.traces.reading.answer import find_answer, row_answer
from tracegrade.traces.reading.main_path import MainPath
from tracegrade.traces.reading.question import find_history, find_question, row_history, row_question
from tracegrade.traces.retrievals import Retrieval
from tracegrade.traces.span import Span
from tracegrade.traces.values import as_str, from_json, is_placeholder, resource_attributes

# Marks the span of an answer-sheet row, so that it is read by the same rules when it has been stored.
_ROW = "tracegrade.row"
_NONE: frozenset[str] = frozenset()
_as_set = lru_cache(maxsize=4)(frozenset[str])


class Trace:
    """The spans of one request. Everything is read from their bytes on first use, and then kept."""

    def __init__(self, spans: Iterable[Group], logs: Iterable[Group] = ()) -> None:
        self._groups = list(spans)
        self._logs = list(logs)

    @staticmethod
    def from_groups(spans: Iterable[Group], logs: Iterable[Group] = ()) -> "Trace":
        """A trace from its encoded spans and GenAI log records, in any order and with any repeats."""
        return Trace(spans, logs)

    @staticmethod
    def from_values(
        inputs: Any,
        outputs: Any,
        *,
        trace_id: str | None = None,
        name: str = "root_span",
        service: str | None = None,
        session_id: str | None = None,
        tags: Mapping[str, Any] | None = None,
        start_time_ns: int | None = None,
    ) -> "Trace":
        """The one-span trace of a row that has only inputs and outputs."""
        return _RowTrace(inputs, outputs, trace_id, name, service, session_id, tags, start_time_ns)

    def groups(self) -> list[Group]:
        """The encoded spans, as they were given."""
        return self._groups

    def log_groups(self) -> list[Group]:
        return self._logs

    @lazy
    def _graph(self) -> SpanGraph:
        return SpanGraph(self._groups, self._logs, self)

    @lazy
    def _main_path(self) -> MainPath:
        return MainPath(self._graph)

    @lazy
    def info(self) -> TraceInfo:
        return TraceInfo(self)

    @property
    def data(self) -> TraceData:
        return TraceData(self)

    @lazy
    def trace_id(self) -> str:
        """32 hex digits."""
        graph = self._graph
        span = next(iter((graph.by_id or graph.evaluations).values()), None)
        return "" if span is None else span.trace_id

    @lazy
    def root(self) -> Span | None:
        """The span without a parent, or the one topmost span if its parent never came. None if incomplete."""
        return self._graph.root

    @lazy
    def is_complete(self) -> bool:
        return self.root is not None

    @lazy
    def is_genai(self) -> bool:
        """Whether any span is in a dialect that we know, as opposed to plain HTTP or database spans."""
        if self.root is not None and self.root.dialect.is_genai:
            return True
        return any(span.dialect.is_genai for span in self._graph.by_id.values())

    @lazy
    def inputs(self) -> Any:
        """What the outermost span with content was given, as the app recorded it."""
        span = self._main_path.input_span
        return None if span is None else span.inputs

    @lazy
    def outputs(self) -> Any:
        span = self._main_path.output_span
        return None if span is None else span.outputs

    @property
    def _is_row(self) -> bool:
        return self.root is not None and _ROW in self.root.view.attributes

    @lazy
    def question(self) -> str | None:
        """This turn's user message."""
        if not self._is_row:
            return find_question(self._main_path)
        return None if self.inputs is None else row_question(self.inputs)

    @lazy
    def answer(self) -> str | None:
        """The final text."""
        if not self._is_row:
            return find_answer(self._main_path)
        return None if self.outputs is None else row_answer(self.outputs)

    @lazy
    def history(self) -> list[Message]:
        """The system message and the earlier turns that the trace carries."""
        return row_history(self.inputs, self.question) if self._is_row else find_history(self._main_path, self.question)

    @lazy
    def retrievals(self) -> list[Retrieval]:
        """One entry for each outermost retriever span, in start order."""
        return self._main_path.retrievals

    @lazy
    def documents(self) -> list[Document]:
        return [document for retrieval in self.retrievals for document in retrieval.documents or ()]

    @lazy
    def tool_calls(self) -> list[ToolCall]:
        """The calls of this turn, each once, in the order in which the model asked for them."""
        return tools.tool_calls(self._main_path)

    @lazy
    def available_tools(self) -> list[dict[str, Any]]:
        """The tools that the models were offered, in the shape of OpenAI's chat API."""
        spans = self._graph.spans
        offered = tools.available_tools([span for span in spans if span.is_model_call])
        return offered or tools.available_tools([span for span in spans if span.span_type == "AGENT"])

    @lazy
    def session_id(self) -> str | None:
        return self._identifier("session")

    @lazy
    def user_id(self) -> str | None:
        named = self._identifier("user")
        return self._metadata().get("user_id") if named is None and self._mentions(b"user_id") else named

    @lazy
    def service(self) -> str | None:
        """The `service.name` of the root."""
        span = self.root or next(iter(self._graph.spans), None)
        return None if span is None else as_str(resource_attributes(span.origin.resource).get("service.name"))

    @lazy
    def scored_by(self) -> frozenset[str]:
        """The scorers whose results the spans already carry. An error is no result."""
        graph = self._graph
        has_events = graph.evaluations or any(span.view.events for span in graph.by_id.values())
        return recorded.scorers_with_results(graph) if has_events and self._mentions(recorded.EVENT_MARK) else _NONE

    def why_missing(self, what: str) -> Skip:
        """The skip to raise when the trace has no "inputs", "outputs" or "documents"."""
        if self._is_row and what != "documents":
            if what in ("outputs", "answer") and self.outputs is not None:
                return missing.without_answer(self.outputs, "the row")
            return Skip(f"the row has no {what}")
        return missing.why_missing(self._main_path, what)

    def search_spans(
        self, span_type: str | None = None, name: str | re.Pattern[str] | None = None, span_id: str | None = None
    ) -> list[Span]:
        """The spans for which all given conditions hold. A pattern may match anywhere in the name."""
        spans = self._graph.spans
        if span_type is not None:
            spans = [span for span in spans if span.span_type == span_type]
        if name is not None:
            spans = [span for span in spans if (span.name == name if isinstance(name, str) else name.search(span.name))]
        return [span for span in spans if span_id is None or span.span_id == span_id]

    def search_assessments(
        self, name: str | None = None, *, span_id: str | None = None, all: bool = False, type: str | None = None
    ) -> list[Assessment]:
        """`type` is "feedback" or "expectation". Overridden assessments are listed only with `all=True`."""
        kinds = {None: Assessment, "feedback": Feedback, "expectation": Expectation}
        if type not in kinds:
            raise ConfigError(f'`type` is "feedback" or "expectation", not {type!r}.')
        return [
            item
            for item in self.info.assessments
            if isinstance(item, kinds[type])
            and name in (None, item.name)
            and span_id in (None, item.span_id)
            and (all or item.valid)
        ]

    def to_dict(self) -> dict[str, Any]:
        return stored.to_dict(self)

    def to_json(self, pretty: bool = False) -> str:
        return stored.dumps(self.to_dict(), pretty)

    @staticmethod
    def from_dict(trace_dict: Mapping[str, Any]) -> "Trace":
        """Read what `to_dict` wrote, ours or MLflow's."""
        return stored.from_dict(Trace, trace_dict)

    @staticmethod
    def from_json(trace_json: str | bytes) -> "Trace":
        return Trace.from_dict(stored.loads(trace_json))

    def __reduce__(self) -> tuple[Any, ...]:
        changed = {key: value for key, value in vars(self.info).items() if key != "_trace"}
        return _restore, (self.groups(), self._logs, changed)

    def __repr__(self) -> str:
        return f"Trace(trace_id={self.trace_id!r})"

    def _mentions(self, mark: bytes) -> bool:
        for _, items in self._groups:
            for raw in items:
                if raw.find(mark) >= 0:  # on bytes, `in` first raises and drops a TypeError
                    return True
        return False

    def _identifier(self, label: str) -> str | None:
        ranked = label_keys(label)
        wanted = _as_set(ranked)
        held = [(span, key) for span in self._graph.spans for key in wanted.intersection(span.view.attributes)]
        for span, key in sorted(held, key=lambda holder: ranked.index(holder[1])):
            value = span.get(key)
            # MLflow puts its attributes in JSON quotes, also on the spans of other libraries.
            if isinstance(value, str) and (value.startswith('"') or value == "null"):
                value = from_json(value)
            is_id = isinstance(value, (str, int)) and value != "" and not is_placeholder(value)
            is_trusted = key in span.dialect.own_keys or key not in declared("own_keys")
            if is_id and is_trusted and span.dialect.is_label(key, str(value)):
                return str(value)
        return None

    def _labels(self, prefix: str) -> dict[str, str]:
        spans = reversed(self._graph.spans)  # so that the root's win
        return {key: as_text(value) for span in spans for key, value in span.under(prefix).items()}

    def _metadata(self) -> dict[str, str]:
        return recorded.app_metadata(self._graph.spans) | self._labels(mlflow.METADATA_PREFIX)

    def _tags(self) -> dict[str, str]:
        known = {TRACE_NAME: self.root and self.root.name, "service.name": self.service}
        return {key: value for key, value in known.items() if value} | self._labels(mlflow.TAG_PREFIX)

    def _recorded_assessments(self) -> list[Assessment]:
        carried = self._mentions(recorded.EVENT_MARK) or self._mentions(recorded.EXPECTATION_MARK)
        return recorded.recorded_assessments(self._graph) if carried else []

    @lazy
    def _times(self) -> tuple[int, int]:
        views = [span.view for span in ([self.root] if self.root else self._graph.spans)]
        return min((view.start for view in views), default=0), max((view.end for view in views), default=0)

    @property
    def _failed(self) -> bool:
        return self._main_path.failed


class _RowTrace(Trace):
    """Answers from the row's own values, and encodes its span only for those who ask for spans."""

    _is_row = is_genai = is_complete = True
    _failed = False
    scored_by = _NONE
    user_id = None

    def __init__(
        self,
        inputs: Any,
        outputs: Any,
        trace_id: str | None,
        name: str,
        service: str | None,
        session_id: str | None,
        tags: Mapping[str, Any] | None,
        start_time_ns: int | None,
    ) -> None:
        self.inputs, self.outputs, self.service = inputs, outputs, service
        self.session_id = None if session_id is None else str(session_id)
        self.trace_id = os.urandom(16).hex() if trace_id is None else _checked_id(trace_id)
        start = time.time_ns() if start_time_ns is None else start_time_ns
        self._times = start, start + 1000  # Jaeger warns of a span without length
        self._name = name
        self._own_tags = {str(key): as_text(value) for key, value in tags.items()} if tags else {}
        self._logs, self.retrievals, self.tool_calls = [], [], []

    @lazy
    def _groups(self) -> list[Group]:  # type: ignore[override]
        values = {mlflow.TYPE: "CHAIN", mlflow.INPUTS: self.inputs, mlflow.OUTPUTS: self.outputs}
        values["session.id"] = self.session_id
        attributes: dict[str, Any] = {key: to_json(value) for key, value in values.items() if value is not None}
        attributes |= {mlflow.TAG_PREFIX + key: value for key, value in self._own_tags.items()} | {_ROW: True}
        trace_id = bytes.fromhex(self.trace_id)
        span_id = trace_id[8:] if any(trace_id[8:]) else trace_id[:8]
        start, end = self._times
        span = encode_span(
            trace_id=trace_id, span_id=span_id, name=self._name, start=start, end=end, attributes=attributes, status=1
        )
        return [(encode_origin({"service.name": self.service} if self.service else {}, "tracegrade"), [span])]

    def _metadata(self) -> dict[str, str]:
        return {}

    def _tags(self) -> dict[str, str]:
        return {TRACE_NAME: self._name} | ({"service.name": self.service} if self.service else {}) | self._own_tags

    def _recorded_assessments(self) -> list[Assessment]:
        return []


def _checked_id(trace_id: str) -> str:
    digits = bare_trace_id(trace_id)
    if not re.fullmatch("[0-9a-f]{32}", digits):
        raise ConfigError(f"A trace id is 32 hex digits, with or without 'tr-' in front, not {trace_id!r}.")
    return digits


def _restore(spans: list[Group], logs: list[Group], info: dict[str, Any]) -> Trace:
    trace = Trace(spans, logs)
    vars(trace.info).update(info)
    if session_id := info.get("trace_metadata", {}).get(keys.SESSION):
        trace.session_id = session_id
    return trace


def traces_from_groups(spans: Iterable[Group], logs: Iterable[Group] = ()) -> list[Trace]:
    """The traces in a mix of encoded spans and log records, oldest first. A record without a span is left out."""
    records = _by_trace(logs, LogHead)
    traces = [
        Trace(groups.items(), records.get(trace_id, {}).items())
        for trace_id, groups in _by_trace(spans, SpanHead).items()
    ]
    return sorted(traces, key=lambda trace: (trace._times[0], trace.trace_id))


def _by_trace(groups: Iterable[Group], head: type[SpanHead | LogHead]) -> dict[bytes, dict[Origin, list[bytes]]]:
    traces: dict[bytes, dict[Origin, list[bytes]]] = {}
    for origin, items in groups:
        for raw in items:
            try:
                trace_id = head.FromString(raw).trace_id
            except DecodeError:
                continue
            traces.setdefault(trace_id, {}).setdefault(origin, []).append(raw)
    return traces
