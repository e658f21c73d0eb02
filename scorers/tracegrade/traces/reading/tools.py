"""The tools that a trace used, and those that it offered the model.

A call shows up in the model's output, in a tool span and in every later prompt. Tool spans say what ran, the
model's outputs give the order and stand in where there are no spans, and prompts supply only results.
"""

from collections import deque
from collections.abc import Container
from dataclasses import replace
from typing import Any

from tracegrade.text import to_json
from tracegrade.traces.dialects import declared
from tracegrade.traces.graph import SpanGraph, start_order
from tracegrade.traces.messages import ToolCall
from tracegrade.traces.parsing.repr_signs import is_repr
from tracegrade.traces.reading.calls import TWIN_WINDOW, ModelCall, overlap
from tracegrade.traces.reading.main_path import MainPath
from tracegrade.traces.reading.state import STRUCTURED_KEY
from tracegrade.traces.reading.tool_results import ToolResults
from tracegrade.traces.span import Span
from tracegrade.traces.span_types import SpanType
from tracegrade.traces.values import as_dict, as_list, first_of, from_json

_LEVELS = 5  # how many keys `_keys` gives, from the closest match to the loosest
_MAX_LAYERS = 8
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parameters_json_schema")


def tool_calls(main: MainPath) -> list[ToolCall]:
    """Each call once, in the order in which the model asked for them."""
    calls, executed = main.calls or _untraced_loop(main), _executed(main.graph)
    if (executed or len(calls) > 1) and main.outside:
        calls = [call for call in calls if call.spans[0] not in main.outside]
        executed = [call for call in executed if call.span not in main.outside]
    spanned = {call.name for call in executed}
    waiting: dict[tuple[str, ...], deque[ToolCall]] = {}
    for call in executed:
        for key in _keys(call):
            waiting.setdefault(key, deque()).append(call)
    requests = [
        ((model_call.start, position), number, request)
        for number, model_call in enumerate(calls)
        for position, request in enumerate(_requested(model_call))
    ]
    if not executed and requests and requests[-1][1] == len(calls) - 1 and _has_structured_answer(main):
        requests.pop()  # the model handed that answer over by calling a tool that is named after its schema
    if not executed and not requests:
        return []
    places: dict[int, tuple[int, int]] = {}
    results = ToolResults(calls, [request for _, _, request in requests])
    # The closest matches first, so that a loose one never takes a better one's span.
    keyed = [(entry, _keys(entry[2])) for entry in requests] if executed else []
    for level in range(_LEVELS):
        unmatched = []
        for entry, keys in keyed:
            place, number, request = entry
            queue = waiting.get(keys[level]) if level > 1 or request.id else None
            while queue and (id(queue[0]) in places or _start(queue[0]) < place[0] - 1_000_000):
                queue.popleft()
            if not queue:
                unmatched.append((entry, keys))
                continue
            call = queue.popleft()
            places[id(call)] = place
            call.id = call.id or request.id
            if not isinstance(call.arguments, dict) and request.arguments is not None:
                call.arguments = request.arguments
            if call.result is None and call.exception is None:
                call.result = results.of(request, number)
        keyed = unmatched
    if calls and len(places) < len(executed):
        executed = _across_pauses(executed, places, calls[0])
    placed = [(places.get(id(call), (_start(call), 0)), call) for call in executed]
    for place, number, request in (entry for entry, _ in keyed) if executed else requests:
        result = results.of(request, number)
        # Beside tool spans, a request without one counts only if its tool is not traced and it is seen to have run.
        is_handoff = number + 1 < len(calls) and request.name.startswith(declared("handoff_prefixes"))
        is_untraced = (result is not None or is_handoff) and request.name not in spanned
        if not executed or is_untraced or calls[number].replier.dialect.loses_tool_spans:
            placed.append((place, replace(request, result=result)))
    handovers = {call.name for call in executed if call.span and call.span.dialect.is_output_tool(call.span, call.name)}
    return [call for _, call in sorted(placed, key=lambda entry: entry[0]) if call.name not in handovers]


def _across_pauses(executed: list[ToolCall], requested: Container[int], first: ModelCall) -> list[ToolCall]:
    """A tool that waited for a person's approval runs in a span that no request in the trace accounts for.

    Either the request went to an earlier span that only paused, or it was made in an earlier trace and is in the first
    prompt. `requested` holds the `id()` of each call that has its request.
    """
    paused: dict[tuple[str, str], ToolCall] = {}
    kept = []
    for call in executed:
        if id(call) in requested:
            if call.span and call.span.outputs is None and call.exception is None and call.arguments is not None:
                paused[call.name, to_json(call.arguments)] = call
        elif paused and (call.result is not None or call.exception):
            if waited := paused.pop((call.name, to_json(call.arguments)), None):
                waited.result, waited.exception, waited.span = call.result, call.exception, call.span
                continue
        elif isinstance(call.arguments, str | int | float) and _start(call) < first.start:
            call.arguments = _with_its_name(call, first)
        kept.append(call)
    return kept


def _with_its_name(call: ToolCall, first: ModelCall) -> Any:
    """A span may have a lone argument without the name that its request gave it."""
    last_round = next((message.tool_calls for message in reversed(first.prompt) if message.tool_calls), [])
    asked = (as_dict(request.arguments) for request in last_round[:TWIN_WINDOW] if request.name == call.name)
    return next((given for given in asked if list(map(str, given.values())) == [str(call.arguments)]), call.arguments)


def _has_structured_answer(main: MainPath) -> bool:
    return main.output_span is not None and as_dict(main.output_span.outputs).get(STRUCTURED_KEY) is not None


def _untraced_loop(main: MainPath) -> list[ModelCall]:
    """An agent whose model calls have no spans may list this turn's steps as its output."""
    span = main.output_span
    if span is None or span.span_type != SpanType.AGENT or span.dialect.has_app_values:
        return []
    is_this_turn = all(message.role != "user" for message in span.output_messages)
    return [ModelCall([span])] if is_this_turn else []


def _start(call: ToolCall) -> int:
    return call.span.view.start if call.span else 0


def _keys(call: ToolCall) -> tuple[tuple[str, ...], ...]:
    arguments = call.arguments
    ordered = sorted(arguments.items(), key=lambda item: str(item[0])) if isinstance(arguments, dict) else arguments
    name, call_id = call.name, call.id or ""
    text = to_json(ordered)
    values = arguments.values() if isinstance(arguments, dict) else as_list(arguments)
    return (
        ("both", name, call_id, text),
        ("id", name, call_id),  # second, since some servers give every call the same id
        ("arguments", name, text),
        ("values", name, *map(str, values)),  # a span may have the arguments without their names
        ("name", name),
    )


def _requested(call: ModelCall) -> list[ToolCall]:
    span = call.replier
    # The model's span may be a client library's, and only the agent above it knows which tool ends its run.
    knowing = [span] if span.parent is None else [span, span.parent]
    return [ask for ask in call.requests if not any(one.dialect.is_output_tool(one, ask.name) for one in knowing)]


def _executed(graph: SpanGraph) -> list[ToolCall]:
    calls: list[ToolCall] = []
    recent: deque[ToolCall] = deque(maxlen=TWIN_WINDOW)
    for span in sorted((span for span in graph.spans if span.span_type == SpanType.TOOL), key=start_order):
        call = span.dialect.tool_call(span)
        if call is None:
            continue
        twin = next((other for other in recent if other.name == call.name and _is_twin(graph, other, call)), None)
        if twin is None:
            calls.append(call)
            recent.append(call)
            continue
        if not isinstance(twin.arguments, dict) and call.arguments is not None:
            twin.arguments = call.arguments
        twin.result = call.result if twin.result is None else twin.result
        twin.exception = twin.exception or (call.exception if twin.result is None else None)
        twin.id = twin.id or call.id
    return calls


def _is_twin(graph: SpanGraph, earlier: ToolCall, later: ToolCall) -> bool:
    first, second = earlier.span, later.span
    if first is None or second is None or (earlier.id and later.id and earlier.id != later.id):
        return False
    if isinstance(earlier.arguments, dict) and isinstance(later.arguments, dict):
        shared = earlier.arguments.keys() & later.arguments.keys()
        if any(earlier.arguments[key] != later.arguments[key] for key in shared):
            return False
    if _wraps(graph, first, second):
        return True
    return first.origin.scope != second.origin.scope and overlap(first, second)


def _wraps(graph: SpanGraph, outer: Span, inner: Span) -> bool:
    """Whether one tool span lies in another, with no agent or model call between them that could have asked again."""
    above = graph.parents[inner]
    for _ in range(_MAX_LAYERS):
        if above is None or above is outer or above.is_model_call or above.span_type == SpanType.AGENT:
            break
        above = graph.parents[above]
    return above is outer


def available_tools(spans: list[Span]) -> list[dict[str, Any]]:
    """Every tool that a model was offered, once, in the shape of OpenAI's chat API."""
    tools: dict[str, dict[str, Any]] = {}
    for span in spans:
        for entry in as_list(span.dialect.tools(span)):
            entry = from_json(entry)
            entry = {"name": entry} if isinstance(entry, str) and not is_repr(entry) else as_dict(entry)
            for item in as_list(first_of(entry, "function_declarations", "functionDeclarations")) or [entry]:
                item = as_dict(first_of(as_dict(item), "function", "toolSpec")) or as_dict(item)
                if isinstance(name := item.get("name"), str) and name not in tools:
                    schema = as_dict(from_json(first_of(item, *_SCHEMA_KEYS)))
                    details = {"description": item.get("description"), "parameters": schema.get("json", schema)}
                    tools[name] = {"name": name} | {key: value for key, value in details.items() if value}
    return [{"type": "function", "function": function} for function in tools.values()]
