"""BeeAI, as OpenInference records it.

The framework emits events. Current versions make a span of each run, and one of the same kind for each lesser
event in it. Older ones, and JavaScript's, have a span for every event, such as `tool.custom.hours.success-3`.
"""

import re
from typing import Any

from tracegrade.text import as_text
from tracegrade.traces import Message, Span, SpanType, ToolCall
from tracegrade.traces.dialects.openinference import _Framework
from tracegrade.traces.text import named_answer
from tracegrade.traces.values import as_dict, maybe_structure, tool_value, whole

_FINAL = "final_answer"
_EVENT = r"(?:agent|backend|tool)\.(?:.*\.)?([^.]+)\.(\w+)-\d+"
# The events that stand for a call. A model's `start` has the prompt, and its `success` the reply.
_CALL_EVENTS = {SpanType.TOOL: ("success", "error"), SpanType.LLM: ("start", "success", "error")}
_NAME_KEYS = ("llm.model_name", "agent.name", "tool.name", "embedding.model_name")
_FRAMES = (r"Message: (.*)\n\nThis message was created at \S+", r"Your task: (.*)")


class BeeAi(_Framework):
    """A run or an event, in any version's layout."""

    package = "beeai"
    fingerprints = (b"beeai", b".start-", b".success-", b".finish-", b".error-")
    namespaces = ("beeai.",)
    has_app_values = False
    output_tools = (_FINAL,)

    def span_type(self, span: Span) -> str:
        return SpanType.UNKNOWN if self._is_lesser_event(span) else super().span_type(span)

    def _is_lesser_event(self, span: Span) -> bool:
        kind = super().span_type(span)
        if event := re.fullmatch(_EVENT, span.name):
            return event[2] not in _CALL_EVENTS.get(kind, ())
        is_unnamed = not any(key in span.view.attributes for key in _NAME_KEYS)
        return is_unnamed and span.name.islower() and span.name.isidentifier() and kind != SpanType.CHAIN

    def inputs(self, span: Span) -> Any:
        if span.span_type == SpanType.UNKNOWN:
            return None
        value = super().inputs(span)
        return tool_value(span.get("tool.parameters")) if value is None else value

    def outputs(self, span: Span) -> Any:
        # The text of an error stands in for the output.
        return None if span.failed or span.span_type == SpanType.UNKNOWN else super().outputs(span)

    def arguments(self, span: Span) -> Any:
        given = as_dict(span.inputs)
        return given["input"] if given.keys() == {"input", "options"} else super().arguments(span)

    def question(self, span: Span) -> str | None:
        return None if span.span_type == SpanType.TOOL else _bare(super().question(span))

    def answer(self, span: Span) -> str | None:
        if span.span_type == SpanType.TOOL:
            return None
        message = as_dict(whole(maybe_structure(span.outputs)))
        return named_answer(message) if "role" in message else super().answer(span)

    def input_messages(self, span: Span) -> list[Message]:
        messages = super().input_messages(span)
        for message in messages:
            message.content = _bare(message.content) if message.role == "user" else message.content
        return messages

    def output_messages(self, span: Span) -> list[Message]:
        messages = super().output_messages(span)
        if span.is_model_call and len(messages) > 1:  # one for each chunk of a stream
            is_whole = all(message.content is not None or message.tool_calls for message in messages)
            text = "".join(message.content or "" for message in messages) if is_whole else None
            messages = [Message("assistant", text, [call for message in messages for call in message.tool_calls])]
        calls = messages[-1].tool_calls if messages else []
        if [call.name for call in calls] != [_FINAL] or (arguments := calls[0].arguments) is None:
            return messages
        is_text = as_dict(arguments).keys() == {"response"}
        return [Message("assistant", as_text(arguments["response"] if is_text else arguments))]

    def tool_call(self, span: Span) -> ToolCall | None:
        if span.name == "beeai-framework-main":
            return None  # The events below it name the tool.
        call = super().tool_call(span)
        if call is not None and (event := re.fullmatch(_EVENT, call.name)):
            call.name = event[1]
        return call


def _bare(text: str | None) -> str | None:
    """The user's text without the words that an agent puts around it."""
    found = (re.fullmatch(frame, text or "", re.DOTALL) for frame in _FRAMES)
    return next((match[1] for match in found if match), text)
