"""Small traces, written span by span."""

import itertools
import json

from tracegrade.traces import Trace
from tracegrade.traces.formats.encoding import encode_origin, encode_span

TRACE_ID = bytes(range(1, 17))
_ids = itertools.count(1)


class Node:
    """A span and its children. Unless times are given, the children run one after another within it."""

    def __init__(self, attributes, *children, name="step", scope="app", times=None, extra=b"", **fields):
        self.attributes, self.children, self.name, self.scope = attributes, children, name, scope
        self.times, self.extra, self.fields = times, extra, fields
        self.id = next(_ids).to_bytes(8)

    def groups(self, parent=b"", clock=None):
        clock = clock or itertools.count(10**9, 10**7)
        start = next(clock)
        below = [group for child in self.children for group in child.groups(self.id, clock)]
        start, end = self.times or (start, next(clock))
        span = encode_span(
            trace_id=TRACE_ID,
            span_id=self.id,
            parent_id=parent,
            name=self.name,
            start=start,
            end=end,
            attributes=self.attributes,
            **self.fields,
        )
        return [*below, (encode_origin({"service.name": "shop"}, self.scope), [span + self.extra])]

    def trace(self):
        return Trace.from_groups(self.groups())


def plain(*children, **options):
    return Node({"http.request.method": "POST"}, *children, **options)


def step(kind, inputs=None, outputs=None, *children, more=None, **options):
    values = {"mlflow.spanType": kind, "mlflow.spanInputs": inputs, "mlflow.spanOutputs": outputs} | (more or {})
    return Node({key: json.dumps(value) for key, value in values.items() if value is not None}, *children, **options)


def llm(prompt, reply, *children, tokens=None, **options):
    """`prompt` is a user's text or a list of messages. `reply` is a text, or a list of (id, name, arguments)."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    message = {"role": "assistant", "content": reply}
    if isinstance(reply, list):
        calls = [{"id": id, "function": {"name": name, "arguments": json.dumps(args)}} for id, name, args in reply]
        message = {"role": "assistant", "content": None, "tool_calls": calls}
    outputs = None if reply is None else {"choices": [{"message": message}]}
    usage = {"mlflow.chat.tokenUsage": tokens and {"input_tokens": tokens, "output_tokens": 0}}
    return step("CHAT_MODEL", {"messages": messages}, outputs, *children, more=usage, **options)
