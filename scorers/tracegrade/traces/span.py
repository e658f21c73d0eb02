"""One span, read from its encoded bytes only as far as it is asked."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any, NamedTuple

from tracegrade.otlp.groups import Origin
from tracegrade.text import as_text
from tracegrade.traces import dialects
from tracegrade.traces.lazy import lazy
from tracegrade.traces.messages import Message
from tracegrade.traces.parsing.react import read_react
from tracegrade.traces.parsing.streams import stream_events, streamed_text
from tracegrade.traces.parsing.tokens import with_cache_of
from tracegrade.traces.span_types import MODEL_CALLS, SpanType
from tracegrade.traces.values import (
    as_dict,
    decode,
    decode_pairs,
    is_placeholder,
    readable,
    resource_attributes,
    scope_name,
    whole,
)
from tracegrade.traces.views_pb2 import EventView, LinkView, SpanPairs, SpanView

if TYPE_CHECKING:
    from tracegrade.traces.graph import SpanGraph
    from tracegrade.traces.logs import LogRecord
    from tracegrade.traces.trace import Trace

_CACHE_READ = b"cache_read_input_tokens"
_parse = SpanView.FromString
_NEAR = 64


class SpanStatusCode(StrEnum):
    """How a span ended."""

    UNSET = "UNSET"
    OK = "OK"
    ERROR = "ERROR"


@dataclass(slots=True)
class SpanStatus:
    """How a span ended, with the error's text if it failed."""

    status_code: SpanStatusCode
    description: str = ""


@dataclass(slots=True)
class SpanEvent:
    """Something that happened during a span. `timestamp` is in nanoseconds since the epoch."""

    name: str
    timestamp: int | None = None
    attributes: dict[str, Any] = field(default_factory=dict)


class SpanLink(NamedTuple):
    """A span's reference to another, which may be in another trace."""

    trace_id: str
    span_id: str
    attributes: dict[str, Any]


class Span:
    """A span of any instrumentation library, with the surface of MLflow's."""

    # The GenAI log records that were emitted in this span, oldest first.
    logs: "Sequence[LogRecord]" = ()

    def __init__(self, raw: bytes, origin: Origin, graph: "Callable[[], SpanGraph | None] | None" = None) -> None:
        self.raw = raw
        self.origin = origin
        self.view = _parse(raw)
        self._encoded = self.view.attributes  # protobuf builds this map's wrapper on each access, unless one is held
        # A weak reference, so that a trace is freed as soon as it is dropped, with no cycle to be found first.
        self._graph = graph

    @property
    def name(self) -> str:
        return self.view.name.decode("utf-8", "replace")

    @property
    def trace_id(self) -> str:
        return self.view.trace_id.hex()

    @property
    def span_id(self) -> str:
        return self.view.span_id.hex()

    @property
    def parent_id(self) -> str | None:
        parent = self.view.parent_span_id
        return parent.hex() if any(parent) else None

    @property
    def trace(self) -> "Trace | None":
        """The whole trace. Like `parent` and `children`, it is known only while something else holds that trace."""
        graph = self._graph and self._graph()
        return graph.trace() if graph else None

    @property
    def parent(self) -> "Span | None":
        graph = self._graph and self._graph()
        return graph.parents.get(self) if graph else None

    @property
    def children(self) -> "list[Span]":
        """In start order."""
        graph = self._graph and self._graph()
        return graph.children.get(self, []) if graph else []

    @property
    def preceding(self) -> "list[Span]":
        """The siblings that started before it, nearest first. Only the nearest count, which keeps the time linear."""
        siblings = self.parent.children if self.parent else []
        place = bisect_left(siblings, self.view.start, key=lambda sibling: sibling.view.start)
        return siblings[max(place - _NEAR, 0) : place][::-1]

    @property
    def start_time_ns(self) -> int:
        return self.view.start

    @property
    def end_time_ns(self) -> int:
        return self.view.end

    @property
    def failed(self) -> bool:
        return self.view.status.code == 2

    @property
    def status(self) -> SpanStatus:
        status = self.view.status
        code = {1: SpanStatusCode.OK, 2: SpanStatusCode.ERROR}.get(status.code, SpanStatusCode.UNSET)
        return SpanStatus(code, status.message.decode(errors="replace"))

    @property
    def resource(self) -> dict[str, Any]:
        """The attributes of the process that sent the span, such as `service.name`."""
        return dict(resource_attributes(self.origin.resource))

    @property
    def scope(self) -> str:
        """The name of the instrumentation scope, which says what library made the span."""
        return scope_name(self.origin.scope)

    @lazy
    def dialect(self) -> "dialects.Dialect":
        return dialects.recognise(self)

    @lazy
    def span_type(self) -> str:
        return self.dialect.span_type(self)

    @property
    def is_model_call(self) -> bool:
        # Every method of a LlamaIndex model gets the type LLM, also those that only build a request.
        return self.span_type in MODEL_CALLS and self.view.name.find(b"._prepare_") < 0

    @lazy
    def recorded_inputs(self) -> Any:
        """The inputs, or a `Cut` if a length limit has broken them."""
        value = self.dialect.inputs(self)
        return None if type(value) is str and is_placeholder(value) else value

    @lazy
    def recorded_outputs(self) -> Any:
        value = self.dialect.outputs(self)
        return None if type(value) is str and is_placeholder(value) else value

    @property
    def inputs(self) -> Any:
        return whole(self.recorded_inputs)

    @lazy
    def outputs(self) -> Any:
        if self.span_type in (SpanType.RETRIEVER, SpanType.RERANKER):
            return self.dialect.retriever_outputs(self)
        return whole(self.recorded_outputs)

    @lazy
    def input_messages(self) -> list[Message]:
        return self.dialect.input_messages(self)

    @lazy
    def output_messages(self) -> list[Message]:
        messages = self.dialect.output_messages(self)
        value = self.recorded_outputs
        is_read = len(messages) == 1 and messages[0].content != value
        if not is_read and (events := stream_events(value)) is not None:
            text = streamed_text(events)
            messages = [one for one in messages if one.tool_calls] if text is None else [Message("assistant", text)]
        if len(messages) != 1 or not self.is_model_call:
            return messages
        return [_handed_over(self, messages[0]) if messages[0].tool_calls else read_react(messages[0])]

    @property
    def model_name(self) -> str | None:
        return self.dialect.model(self)

    @property
    def token_usage(self) -> dict[str, int] | None:
        usage = self.dialect.usage(self)
        if usage is None or _CACHE_READ not in self.raw:
            return usage
        return with_cache_of(self.outputs, usage)

    @property
    def llm_cost(self) -> dict[str, float] | None:
        return self.dialect.cost(self)

    @lazy
    def attributes(self) -> dict[str, Any]:
        recorded = decode_pairs(SpanPairs.FromString(self.raw).attributes)
        return {key: self.dialect.attribute(key, value) for key, value in recorded.items()}

    def get_attribute(self, key: str) -> Any:
        return self.dialect.attribute(key, self.get(key))

    def get(self, *keys: str) -> Any:
        """The value of the first of these attributes that the span has, exactly as it was recorded."""
        for key in keys:
            if key in self._encoded:
                return decode(self._encoded[key])
        return None

    def under(self, prefix: str) -> dict[str, Any]:
        """The attributes whose keys start with `prefix`, by the rest of the key."""
        keys, found = self._keys, {}
        for index in range(bisect_left(keys, prefix), len(keys)):
            key = keys[index]
            if not key.startswith(prefix):
                break
            found[key[len(prefix) :]] = decode(self._encoded[key])
        return found

    @lazy
    def _keys(self) -> list[str]:
        return sorted(self._encoded)

    @lazy
    def events(self) -> list[SpanEvent]:
        return [
            SpanEvent(event.name.decode(errors="replace"), event.time, decode_pairs(event.attributes))
            for event in readable(EventView, self.view.events)
        ]

    @property
    def links(self) -> list[SpanLink]:
        return [
            SpanLink(link.trace_id.hex(), link.span_id.hex(), decode_pairs(link.attributes))
            for link in readable(LinkView, self.view.links)
        ]

    @property
    def exception(self) -> str | None:
        """What went wrong, if the span failed."""
        if not self.failed:
            return None
        raised = next((event.attributes for event in reversed(self.events) if event.name == "exception"), {})
        named = ": ".join(str(raised[key]) for key in ("exception.type", "exception.message") if raised.get(key))
        return named or self.status.description or str(self.get("error.type") or "error")

    def to_dict(self) -> dict[str, Any]:
        return {
            "trace_id": self.trace_id,
            "span_id": self.span_id,
            "parent_span_id": self.parent_id,
            "name": self.name,
            "span_type": self.span_type,
            "start_time_unix_nano": self.start_time_ns,
            "end_time_unix_nano": self.end_time_ns,
            "status": {"code": f"STATUS_CODE_{self.status.status_code}", "message": self.status.description},
            "inputs": self.inputs,
            "outputs": self.outputs,
            "attributes": self.attributes,
            "events": [asdict(event) for event in self.events],
            "links": [link._asdict() for link in self.links],
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Span, (self.raw, self.origin), {"logs": self.logs}

    def __repr__(self) -> str:
        return f"Span(name={self.name!r}, span_type={self.span_type!r}, span_id={self.span_id!r})"


def _handed_over(span: Span, reply: Message) -> Message:
    """A reply that only calls a framework's answer tool, as the answer. No agent need be above the span."""
    if len(reply.tool_calls) != 1 or reply.tool_calls[0].name not in dialects.declared("answer_tools"):
        return reply
    arguments = list(as_dict(reply.tool_calls[0].arguments).values())
    # An app may have a tool of the same name, so the model must also have been given the framework's words for it.
    sent = [span.raw.decode(errors="replace"), *(message.content or "" for message in span.input_messages[:1])]
    is_frameworks = any(words in text for words in dialects.declared("answer_tool_descriptions") for text in sent)
    if not is_frameworks or len(arguments) != 1 or arguments[0] is None:
        return reply
    return Message(reply.role, as_text(arguments[0]))
