"""Replies in the ReAct format, in which a model without native tool calls writes its steps as text."""

import re

from tracegrade.traces.messages import Message, ToolCall
from tracegrade.traces.values import from_json_or_repr, whole

_STEP = r"(?m)^(?:Action|Function Name): *(.+)\n(?:Action|Function) Input:|^Final Answer:"


def read_react(message: Message) -> Message:
    """The tool call or the final answer that follows a thought. Any other message stays as it is."""
    text = message.content
    if not text or message.tool_calls or not text.startswith(("Thought:", "Action:", "Final Answer:")):
        return message
    if (step := re.search(_STEP, text)) is None:
        return message
    rest = text[step.end() :]
    if step[1] is None:
        return Message(message.role, rest.strip())
    arguments = whole(from_json_or_repr(rest.partition("\nObservation")[0].strip()))
    return Message(message.role, text[: step.start()], [ToolCall(step[1].strip(), arguments)])
