"""Replies in the ReAct format, in which a model without native tool calls writes its steps as text."""

import re

from tracegrade.traces.messages import Message, ToolCall
from tracegrade.traces.values import as_list, as_str, from_repr, tool_value, whole

# What a step is called whose action is code to run.
INTERPRETER = "python_interpreter"
_FENCE = "```"
_STEP = r"(?m)^(?:Action|Function Name): *(.+)\n(?:Action|Function) Input:|^(Final Answer:)|^<code>|^Code:\n```py\w*"


def read_react(message: Message) -> Message:
    """The tool call or the final answer that follows a thought. Any other message stays as it is."""
    text = message.content
    if not text or message.tool_calls:
        return message
    # Prompts show the format in a code block, and models copy the block with it.
    is_fenced = text.startswith(f"{_FENCE}\nThought:")
    text = text.partition("\n")[2] if is_fenced else text
    if not text.startswith(("Thought:", "Action:", "Final Answer:")):
        return message
    if (step := re.search(_STEP, text)) is None:
        return message
    rest = text[step.end() :]
    if step[2]:
        return Message(message.role, _unfenced(rest) if is_fenced else rest.strip())
    if step[1] is None:
        answer = _literal_answer(rest)
        return Message(message.role, text, [ToolCall(INTERPRETER)]) if answer is None else Message(message.role, answer)
    arguments = whole(tool_value(_unfenced(rest.partition("\nObservation")[0])))
    return Message(message.role, text[: step.start()], [ToolCall(step[1].strip(), arguments)])


def _unfenced(text: str) -> str:
    """The text without a closing fence that it did not open itself."""
    text = text.strip()
    return text.removesuffix(_FENCE).rstrip() if text.count(_FENCE) % 2 else text


def _literal_answer(code: str) -> str | None:
    """The text in code that does nothing but call `final_answer` with it."""
    code = code.strip()
    for closer in ("<end_code>", "</code>", "```"):
        code = code.removesuffix(closer).rstrip()
    if not (code.startswith("final_answer(") and code.endswith(")")):
        return None
    arguments = as_list(from_repr(f"[{code.removeprefix('final_answer(')[:-1]}]"))
    return as_str(arguments[0]) if len(arguments) == 1 else None


def with_observations(prompt: list[Message]) -> list[Message]:
    """A prompt that ends in a step and its "Observation:", with the two as a request and its result."""
    if prompt and prompt[-1].role == "user" and (text := prompt[-1].content or "").startswith("Observation:\n"):
        return [Message("tool", text.partition("\n")[2])]
    if not prompt or prompt[-1].role != "assistant":
        return prompt
    _, found, result = (prompt[-1].content or "").partition("\nObservation:")
    step = read_react(prompt[-1])
    return [*prompt[:-1], step, Message("tool", result.strip())] if found and step.tool_calls else prompt
