"""Recognises a trace that a gateway or an instrumented SDK recorded of a judge's own call."""

from tracegrade.judges.prompts.layout import SIGNATURE
from tracegrade.traces import Message, Trace

_MARK = SIGNATURE.encode()


def is_judge_call(trace: Trace) -> bool:
    """Whether every model call in the trace had the judges' system message. Pasting it into a question is no way in."""
    for groups in (trace.groups(), trace.log_groups()):
        for _, items in groups:
            for raw in items:
                if raw.find(_MARK) >= 0:  # quicker than `in`
                    prompts = (span.input_messages for span in trace.data.spans if span.is_model_call)
                    recorded = [messages for messages in prompts if messages]
                    return bool(recorded) and all(map(_has_our_system_message, recorded))
    return False


def _has_our_system_message(messages: list[Message]) -> bool:
    return any(message.role == "system" and (message.content or "").startswith(SIGNATURE) for message in messages)
