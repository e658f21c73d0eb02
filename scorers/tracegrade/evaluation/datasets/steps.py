"""A row's documents and tool calls. They become spans of its trace, so scorers read them as they do live."""

import re
from typing import Any

from tracegrade.evaluation.datasets.cells import listed
from tracegrade.traces import SpanType, Trace
from tracegrade.traces.dialects import mlflow
from tracegrade.traces.documents import parse_documents
from tracegrade.traces.formats.encoding import encode_span
from tracegrade.traces.messages import Message, parse_messages, parse_tool_calls
from tracegrade.traces.values import as_dict, first_of, maybe_json, to_plain, tool_value, whole

_SOURCED = re.compile(r"deepeval_source=(.*?),deepeval_context=(.*)", re.DOTALL)
_TOOL_NAME = re.compile(r"[\w.:/-]+( [\w.:/-]+){0,3}")


def documents_of(value: Any, column: str) -> list[Any]:
    """Each as text, or as a dict with `page_content`. Raises ValueError."""
    value = listed(value, column) if isinstance(value, str) else to_plain(value)
    value = as_dict(value).get("citations", value)  # Azure AI Evaluation
    documents: list[Any] = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, str):
            sourced = _SOURCED.fullmatch(item)
            documents.append({"page_content": sourced[2], "metadata": {"doc_uri": sourced[1]}} if sourced else item)
        elif (found := parse_documents(item)) is not None:
            documents += [document.to_dict() for document in found]
        elif item is not None:
            raise ValueError(f'its {column!r} holds a document without text. Give strings, or {{"content": "..."}}')
    return [document for document in documents if document != ""]


def tool_calls_of(value: Any, column: str) -> list[dict[str, Any]]:
    """Each with its `name` and any of `arguments`, `result`, `exception` and `id`. Raises ValueError."""
    value = listed(value, column) if isinstance(value, str) else to_plain(value)
    if isinstance(value, str):
        value = [name.strip() for name in re.split(r"[,;|\n]", value) if name.strip()]
    return [_tool_call(item, column) for item in (value if isinstance(value, list) else [value])]


def _tool_call(item: Any, column: str) -> dict[str, Any]:
    if isinstance(item, str) and _TOOL_NAME.fullmatch(item):
        return {"name": item}
    fields = as_dict(as_dict(item).get("tool_call")) or as_dict(item)
    if not (calls := parse_tool_calls(fields)):
        raise ValueError(f'its {column!r} holds a call without a name. Write [{{"name": "...", "arguments": {{}}}}]')
    arguments = calls[0].arguments
    if arguments is None:
        arguments = whole(tool_value(first_of(fields, "inputParameters", "input_parameters", "parameters")))
    call = {
        "name": calls[0].name.strip(),
        "arguments": arguments,
        "result": first_of(fields, "result", "output", "outputs", "tool_result"),
        "exception": first_of(fields, "exception", "error"),
        "id": calls[0].id,
    }
    return {key: part for key, part in call.items() if part is not None}


def calls_of_row(given: list[dict[str, Any]] | None, outputs: Any) -> list[dict[str, Any]]:
    """Those given or, where the answer is given as messages, those in it. A call in both has its result from there."""
    recorded = [] if isinstance(outputs, str | None) else _calls_in(parse_messages(to_plain(outputs), "assistant"))
    if not given:
        return recorded
    by_id = {call["id"]: call for call in recorded if call["id"]}
    return [by_id.get(call.get("id"), {}) | call for call in given]


def _calls_in(messages: list[Message]) -> list[dict[str, Any]]:
    """Of this turn only."""
    asked = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
    calls: list[dict[str, Any]] = []
    waiting: list[dict[str, Any]] = []
    for message in messages[asked + 1 :]:
        if message.tool_calls:
            made = [{"name": call.name, "arguments": call.arguments, "id": call.id} for call in message.tool_calls]
            calls += made
            waiting[:0] = made  # a result belongs to the latest request, should an earlier one have got none
        if message.role == "tool":
            _pair(message, waiting)
    return calls


def _pair(result: Message, waiting: list[dict[str, Any]]) -> None:
    """By id or, where either has none, in order."""
    for index, call in enumerate(waiting):
        if not (result.tool_call_id and call["id"]) or call["id"] == result.tool_call_id:
            parsed = whole(maybe_json(result.content))
            waiting.pop(index)["result"] = result.content if parsed is None else parsed
            return


def with_steps(
    trace: Trace, documents: list[Any] | None, calls: list[dict[str, Any]], tools: list[Any] | None
) -> Trace:
    """A row's one-span trace, with a child for its retrieval, for the tools on offer, and for each call."""
    steps: list[tuple[str, dict[str, Any], Any]] = []
    if documents is not None:
        found = [{"page_content": item} if isinstance(item, str) else item for item in documents]
        steps.append(("documents", {mlflow.TYPE: SpanType.RETRIEVER, mlflow.OUTPUTS: found}, None))
    if tools:
        steps.append(("available_tools", {mlflow.TYPE: SpanType.AGENT, "mlflow.chat.tools": tools}, None))
    for call in calls:
        values = {mlflow.TYPE: SpanType.TOOL, mlflow.INPUTS: call.get("arguments"), mlflow.OUTPUTS: call.get("result")}
        steps.append((call["name"], values | {"gen_ai.tool.call.id": call.get("id")}, call.get("exception")))
    [root] = trace.data.spans
    [(origin, spans)] = trace.groups()
    children = [
        encode_span(
            trace_id=bytes.fromhex(trace.trace_id),
            span_id=number.to_bytes(8),
            parent_id=bytes.fromhex(root.span_id),
            name=name,
            start=root.start_time_ns,
            end=root.end_time_ns,
            attributes={key: mlflow.encode_attribute(key, value) for key, value in values.items() if value is not None},
            status=2 if error else 1,
            status_message=str(error or ""),
        )
        for number, (name, values, error) in enumerate(steps, 1)
    ]
    whole_trace = Trace([(origin, [*spans, *children])])
    whole_trace.inputs, whole_trace.outputs = trace.inputs, trace.outputs  # the caller's objects, not their JSON
    return whole_trace
