"""Builds log records and their requests."""

import json

from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord

from tests.support.spans import pairs, span
from tracegrade.otlp.signals import Signal

ANSWER = """
@scorer
def answer_length(outputs: str):
    return len(outputs)
"""


def logs(*records):
    message = Signal.LOGS.request()
    message.resource_logs.add().scope_logs.add(log_records=records)
    return message


def chat_with_its_answer_in_a_log():
    chat = span("chat", None, {"gen_ai.operation.name": "chat"})
    messages = json.dumps([{"role": "assistant", "parts": [{"type": "text", "content": "In 30 days."}]}])
    details = LogRecord(
        trace_id=chat.trace_id,
        span_id=chat.span_id,
        event_name="gen_ai.client.inference.operation.details",
        attributes=pairs({"gen_ai.output.messages": messages}),
    )
    return chat, details
