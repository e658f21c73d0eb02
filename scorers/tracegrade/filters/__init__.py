"""Which traces a filter matches.

A missing key fails every test but IS NULL. The `span.` clauses of a filter are all about one span: it matches
if some span makes it true.
"""

import operator
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from tracegrade.filters.syntax import Clause, FilterError, Junction, parse
from tracegrade.keys import RUN_ID
from tracegrade.text import bare_trace_id, compact, did_you_mean

if TYPE_CHECKING:
    from tracegrade.traces import Span, Trace

__all__ = ["Filter", "FilterError", "applies", "compile_filter", "span_filter"]

# A match is NAMED if it rests on what the trace or a span is called, or on a span's attribute.
_NO, _YES, _NAMED = range(3)
_ORDER = {"=": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class _Key(NamedTuple):
    read: Callable[[Any, str], Iterable[Any]]  # of a trace or a span, given the rest of the key
    type: str = "text"  # or number, or any
    names: bool = False
    choices: tuple[str, ...] = ()
    tidy: Callable[[str], str] = str


def _resource(trace: "Trace", key: str) -> list[Any]:
    return [span.resource.get(key) for span in trace.data.spans]


def _assessed(kind: str) -> _Key:
    return _Key(lambda trace, name: [found.value for found in trace.search_assessments(name, type=kind)], "any")


def _content(trace: "Trace", _: str) -> Iterator[str]:
    for span in trace.data.spans:
        yield span.name
        yield from _leaves([span.inputs, span.outputs, span.attributes, [event.attributes for event in span.events]])


def _leaves(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list | tuple):
            pending += value.values() if isinstance(value, dict) else value
        elif value is not None:
            yield compact(value)


def _run_id(trace: "Trace", _: str) -> list[Any]:
    return [trace.root and trace.root.get_attribute(RUN_ID), *_resource(trace, RUN_ID)]


def _end_time(trace: "Trace", _: str) -> list[Any]:
    return [trace.info.request_time + (trace.info.execution_duration or 0)]


_DURATION = _Key(lambda trace, _: [trace.info.execution_duration], "number")
_TRACE_ID = _Key(lambda trace, _: [trace.trace_id], names=True, tidy=bare_trace_id)
_SERVICE = _Key(lambda trace, _: _resource(trace, "service.name"))
_TRACE_KEYS = {
    "status": _Key(
        lambda trace, _: [trace.info.state], choices=("OK", "ERROR", "IN_PROGRESS", "STATE_UNSPECIFIED"), tidy=str.upper
    ),
    "name": _Key(lambda trace, _: [trace.root and trace.root.name], names=True),
    "service": _SERVICE,
    "service.name": _SERVICE,
    "session_id": _Key(lambda trace, _: [trace.session_id]),
    "user_id": _Key(lambda trace, _: [trace.user_id]),
    "request_id": _TRACE_ID,
    "trace_id": _TRACE_ID,
    "client_request_id": _Key(lambda trace, _: [trace.info.client_request_id]),
    "run_id": _Key(_run_id),
    "timestamp_ms": _Key(lambda trace, _: [trace.info.request_time], "number"),
    "end_time_ms": _Key(_end_time, "number"),
    "execution_time_ms": _DURATION,
    "duration_ms": _DURATION,
    "text": _Key(_content),
}
_SPAN_KEYS = {
    "span.name": _Key(lambda span, _: [span.name], names=True),
    "span.type": _Key(lambda span, _: [span.span_type], names=True, tidy=str.upper),
    "span.status": _Key(lambda span, _: [span.status.status_code], choices=("OK", "ERROR", "UNSET"), tidy=str.upper),
    "span.service": _Key(lambda span, _: [span.resource.get("service.name")]),
    "span.duration_ms": _Key(lambda span, _: [(span.end_time_ns - span.start_time_ns) / 1e6], "number"),
}
_TAG = _Key(lambda trace, key: [trace.info.tags.get(key)])
_METADATA = _Key(lambda trace, key: [trace.info.trace_metadata.get(key)])
_PREFIXES = {
    "span.attributes.": _Key(lambda span, key: [span.get_attribute(key)], "any", names=True),
    "resource.attributes.": _Key(_resource, "any"),
    "resource.": _Key(_resource, "any"),
    "tags.": _TAG,
    "tag.": _TAG,
    "metadata.": _METADATA,
    "request_metadata.": _METADATA,
    "feedback.": _assessed("feedback"),
    "expectation.": _assessed("expectation"),
}

# Takes the trace, the span in question, and what is already known of clauses about the whole trace.
_Test = Callable[["Trace", "Span | None", dict[int, int]], int]


class Filter:
    """A compiled filter."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._per_span = False
        # Every trace that `names` accepts has one of these as a span's name or attribute key. "" stands for any trace.
        self.clues: set[str] = set()
        self._test = self._compile(parse(text))

    def matches(self, trace: "Trace") -> bool:
        return any(self._results(trace))

    def matches_span(self, trace: "Trace", span: "Span") -> bool:
        return bool(self._test(trace, span, {}))

    def names(self, trace: "Trace") -> bool:
        """Whether it matches by asking for this kind of trace, as `name = 'GET /x'` does and `status = 'OK'` not."""
        return _NAMED in self._results(trace)

    def _results(self, trace: "Trace") -> Iterator[int]:
        known: dict[int, int] = {}
        return (self._test(trace, span, known) for span in (trace.data.spans if self._per_span else [None]))

    def _compile(self, node: Junction | Clause) -> _Test:
        if isinstance(node, Clause):
            return self._clause(node)
        parts = [self._compile(part) for part in node.parts]
        needs_all = node.joiner == "AND"

        def test(trace: "Trace", span: "Span | None", known: dict[int, int]) -> int:
            best = _NO
            for part in parts:
                result = part(trace, span, known)
                if needs_all and not result:
                    return _NO
                best = max(best, result)
            return best

        return test

    def _clause(self, clause: Clause) -> _Test:
        key, rest = self._key(clause)
        holds, is_null = self._comparison(clause, key), clause.operator == "NULL"
        asks_for_it = clause.negated == is_null and (key.names or rest == "mlflow.traceName")
        if asks_for_it:
            self.clues.update(_clues(clause, key, rest))
        matched = _NAMED if asks_for_it else _YES

        def result(subject: Any) -> int:
            # A key can have several values, such as a trace's services. A negated test must hold for all.
            values = [value for value in key.read(subject, rest) if value is not None]
            if is_null:
                return matched if bool(values) == clause.negated else _NO
            return matched if values and any(map(holds, values)) != clause.negated else _NO

        if clause.key.lower().startswith("span."):
            self._per_span = True
            return lambda trace, span, known: result(span)

        def once(trace: "Trace", span: "Span | None", known: dict[int, int]) -> int:
            if clause.key_at not in known:
                known[clause.key_at] = result(trace)
            return known[clause.key_at]

        return once

    def _key(self, clause: Clause) -> tuple[_Key, str]:
        lowered = clause.key.lower()
        for prefix, key in _PREFIXES.items():
            if lowered.startswith(prefix):
                return key, clause.key[len(prefix) :]
        bare = re.sub(r"^(?:trace|attributes?|attr)\.", "", lowered)
        for name in (bare, f"{bare}_ms"):
            if found := _TRACE_KEYS.get(name) or _SPAN_KEYS.get(name if bare == lowered else ""):
                return found, ""
        if lowered.startswith("span."):
            close = did_you_mean(lowered, _SPAN_KEYS, cutoff=0.8, show=str)
            problem = f"there is no key {clause.key!r}.{close} Use {', '.join(_SPAN_KEYS)} or span.attributes.<key>."
            raise FilterError.at(self.text, clause.key_at, problem)
        if lowered.startswith("human."):
            problem = "people's feedback comes after a filter is tested. Put this clause in also_when (--also-when)."
            raise FilterError.at(self.text, clause.key_at, problem)
        known = [*_TRACE_KEYS, *_SPAN_KEYS]
        close = did_you_mean(bare, known, cutoff=0.7, show=str)
        open_keys = "span.attributes.<key>, resource.<key>, tags.<key>, metadata.<key>, feedback.<name>"
        problem = f"there is no key {clause.key!r}.{close} Use {', '.join(known)}, {open_keys} or expectation.<name>."
        raise FilterError.at(self.text, clause.key_at, problem)

    def _comparison(self, clause: Clause, key: _Key) -> Callable[[Any], bool]:
        self._check(clause, key)
        if clause.operator == "NULL":
            return bool
        wanted = [value if isinstance(value, float) else key.tidy(value) for value, _ in clause.values]
        if clause.operator in ("=", "IN"):
            texts = {value for value in wanted if isinstance(value, str)}
            numbers = set(wanted) - texts
            return lambda value: key.tidy(compact(value)) in texts or (bool(numbers) and _as_number(value) in numbers)
        if clause.operator in _ORDER:
            return lambda value: (number := _as_number(value)) is not None and _ORDER[clause.operator](number, *wanted)
        given, at = str(clause.values[0].value), clause.values[0].at
        flags = re.IGNORECASE if clause.operator == "ILIKE" or key.tidy is not str else 0
        try:
            pattern = re.compile(given if clause.operator == "RLIKE" else _like(given), flags)
        except (re.error, OverflowError, ValueError, RecursionError) as error:
            raise FilterError.at(self.text, at, f"this is not a regular expression: {error}.") from None
        return lambda value: pattern.search(compact(value)) is not None

    def _check(self, clause: Clause, key: _Key) -> None:
        orders, is_pattern = clause.operator[0] in "<>", clause.operator.endswith("LIKE")
        if (orders and key.type == "text") or (is_pattern and key.type == "number"):
            use = "text. Use =, !=, LIKE, ILIKE, RLIKE or IN" if orders else "a number. Use =, !=, <, <=, > or >="
            raise FilterError.at(self.text, clause.operator_at, f"{clause.key} is {use}.")
        for value, at in clause.values:
            if isinstance(value, float):
                if is_pattern or key.type == "text":
                    raise FilterError.at(self.text, at, f"{clause.key} takes text here. Put the value in quotes.")
            elif orders or key.type == "number":
                raise FilterError.at(self.text, at, f"{clause.key} takes a number here, without quotes.")
            elif key.choices and not is_pattern and key.tidy(value) not in key.choices:
                raise FilterError.at(self.text, at, f"{clause.key} is one of {', '.join(map(repr, key.choices))}.")


@lru_cache(maxsize=1024)
def compile_filter(text: str) -> Filter:
    """Raises `FilterError`, with the position of the mistake."""
    return Filter(text)


@lru_cache(maxsize=1024)
def span_filter(text: str) -> Filter:
    """A scorer's `on_spans`, which has `span.` clauses only. Raises `FilterError`."""
    pending = [parse(text)]
    while pending:
        node = pending.pop()
        if isinstance(node, Junction):
            pending += node.parts[::-1]
        elif not node.key.lower().startswith("span."):
            close = did_you_mean(f"span.{node.key.lower()}", _SPAN_KEYS, cutoff=0.85, show=str)
            problem = (
                f"on_spans takes only {', '.join(_SPAN_KEYS)} and span.attributes.<key>, not {node.key!r}.{close} "
                "To choose traces, use filter_string."
            )
            raise FilterError.at(text, node.key_at, problem)
    return compile_filter(text)


def applies(filter_string: str | None, service: str | None, trace: "Trace") -> bool:
    """Whether a live scorer with this filter and service should see the trace.

    Health checks and database calls have a status and a service too, so a trace with no GenAI span must be
    asked for by name.
    """
    if service is not None and service not in _resource(trace, "service.name"):
        return False
    if not filter_string:
        return trace.is_genai
    wanted = compile_filter(filter_string)
    return wanted.matches(trace) if trace.is_genai else wanted.names(trace)


def _clues(clause: Clause, key: _Key, rest: str) -> list[str]:
    if key is _PREFIXES["span.attributes."]:
        return [rest]
    if clause.operator not in ("=", "IN") or key is _TRACE_ID:
        return [""]
    texts = [value if isinstance(value, str) else "" for value, _ in clause.values]
    if key is _SPAN_KEYS["span.type"]:  # a span of any other type is a GenAI span
        return [""] if "UNKNOWN" in map(str.upper, texts) else []
    return texts


def _like(pattern: str) -> str:
    """A regular expression for a LIKE pattern. Atomic groups keep `%a%b%c%` from backtracking."""
    pieces = [""]
    for escaped, char in re.findall(r"\\([%_\\])|(.)", pattern, re.DOTALL):
        if char == "%":
            pieces.append("")
        else:
            pieces[-1] += "." if char == "_" else re.escape(escaped or char)
    first, *rest = pieces
    middle = "".join(f"(?>.*?{piece})" for piece in rest[:-1])
    return rf"(?s)\A{first}{middle}{f'.*{rest[-1]}' if rest else ''}\Z"


def _as_number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None
