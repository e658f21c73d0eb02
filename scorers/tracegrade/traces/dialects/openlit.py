"""OpenLIT, whichever framework it records."""

import re

from tracegrade.traces import Message, Span
from tracegrade.traces.dialects.genai import GenAi
from tracegrade.traces.messages import parse_messages

_ROLE = r"(?m)^(system|developer|user|assistant|tool): "


class OpenLit(GenAi):
    """OpenLIT's current spans, which follow the GenAI conventions."""

    name = "OpenLIT"
    scopes = ("openlit",)
    namespaces = ("openlit",)
    capture_switch = "pass capture_message_content=True to openlit.init()"


class OpenLitTranscripts(OpenLit):
    """Older OpenLIT, which records a prompt as one text with "role: " before each message."""

    scopes = ("openlit.otel.tracing",)

    def input_messages(self, span: Span) -> list[Message]:
        if not isinstance(span.inputs, str) or not re.match(_ROLE, span.inputs):
            return super().input_messages(span)
        pieces = re.split(_ROLE, span.inputs)[1:]
        turns = zip(pieces[::2], pieces[1::2], strict=True)
        # A request for tools has no text, which is written as Python prints it.
        texts = ((role, text.removesuffix("\n")) for role, text in turns)
        return parse_messages([{"role": role, "content": None if text == "None" else text} for role, text in texts])
