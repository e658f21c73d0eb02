"""GitHub Copilot's command line, which follows the GenAI conventions."""

from tracegrade.traces import Message, Span
from tracegrade.traces.dialects.genai import GenAi
from tracegrade.traces.messages import user_text


class Copilot(GenAi):
    """Tells the notices that Copilot sends its model from the user's messages."""

    name = "GitHub Copilot"
    scopes = ("github.copilot",)

    def input_messages(self, span: Span) -> list[Message]:
        messages = super().input_messages(span)
        for message in messages:
            # The model hears that a background task has ended as if the user had said so.
            text = (message.content or "").strip()
            if text.startswith("<system_notification>") and text.endswith("</system_notification>"):
                message.role = "tool"
        return messages

    def question(self, span: Span) -> str | None:
        return user_text(span.input_messages) if span.input_messages else super().question(span)
