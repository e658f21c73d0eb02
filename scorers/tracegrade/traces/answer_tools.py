"""The tools through which frameworks have a model hand over its answer."""

from typing import TYPE_CHECKING

from tracegrade.text import as_text
from tracegrade.traces.dialects import declared
from tracegrade.traces.messages import Message
from tracegrade.traces.values import as_dict

if TYPE_CHECKING:
    from tracegrade.traces.span import Span


def handed_over(span: "Span", reply: Message) -> Message:
    """A reply that only calls such a tool, as the answer. The span may be any client's, with no agent above it."""
    if len(reply.tool_calls) != 1 or reply.tool_calls[0].name not in declared("answer_tools"):
        return reply
    arguments = list(as_dict(reply.tool_calls[0].arguments).values())
    # An app may have a tool of the same name, so the model must also have been given the framework's words for it.
    sent = [span.raw.decode(errors="replace"), *(message.content or "" for message in span.input_messages[:1])]
    is_frameworks = any(words in text for words in declared("answer_tool_descriptions") for text in sent)
    if not is_frameworks or len(arguments) != 1 or arguments[0] is None:
        return reply
    return Message(reply.role, as_text(arguments[0]))
