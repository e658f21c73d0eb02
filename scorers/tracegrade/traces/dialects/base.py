"""What a dialect tells us about a span, and the readings that most libraries share."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from tracegrade.traces import dialects
from tracegrade.traces.documents import Document, parse_documents
from tracegrade.traces.messages import Message, ToolCall, parse_messages, parse_prompt, parse_reply, tool_result
from tracegrade.traces.parsing.tokens import costs, token_usage
from tracegrade.traces.span_types import SIDE_STEPS, SpanType
from tracegrade.traces.text import QUESTION_KEYS, is_prose, named_answer, named_question, texts_in
from tracegrade.traces.values import as_dict, as_str, first_of, from_json, maybe_json, tool_value, whole

if TYPE_CHECKING:
    from tracegrade.traces.span import Span

__all__ = ["Dialect", "costs", "token_usage"]

# Most libraries call a type by its own name.
USUAL_TYPES = {kind.lower(): kind for kind in (SpanType.LLM, SpanType.CHAIN, SpanType.AGENT, *SIDE_STEPS)}
_QUESTION_ATTRIBUTES = ("question", "user_message", "user_input", "user.message", "user.question", "app.question")


class Dialect:
    """How one instrumentation library writes spans.

    Most dialects only name their keys. Override a method where that is not enough. Methods must not raise on
    odd data: return None, or an empty list, for what cannot be read.
    """

    # The library that recorded the span. A subclass for one framework or version of it keeps the name.
    name = "plain"
    # A span that has any of these attributes is in this dialect.
    markers: tuple[str, ...] = ()
    # If there are any, the name of the span's instrumentation scope must also start with one of these.
    scopes: tuple[str, ...] = ()
    # Of built-in dialects the highest is tried first, and among equals a subclass before its base. Most vendors also
    # write `gen_ai.*` keys, some with another meaning, so the conventions themselves rank low.
    precedence = 30
    # The attribute that holds a span's type, and the `SpanType` of each of its values.
    type_key = ""
    types: Mapping[str, str] = {}
    default_type = SpanType.UNKNOWN
    # For each of these, the first attribute that a span has is used.
    input_keys: tuple[str, ...] = ()
    output_keys: tuple[str, ...] = ()
    tool_name_keys: tuple[str, ...] = ("gen_ai.tool.name",)
    tool_id_keys: tuple[str, ...] = ("gen_ai.tool.call.id",)
    model_keys: tuple[str, ...] = ("gen_ai.request.model", "gen_ai.response.model")
    tools_keys: tuple[str, ...] = ("gen_ai.tool.definitions",)
    # These are looked for on every span, since apps often set them on a plain one.
    session_keys: tuple[str, ...] = ()
    user_keys: tuple[str, ...] = ()
    # Those of them that the library fills in itself when the app gives none. Any other key wins over these.
    made_up_keys: tuple[str, ...] = ()
    # Those of them that are such common words that they count only on this library's spans.
    own_keys: tuple[str, ...] = ()
    # Where the app's own metadata is: attributes that hold a JSON object of it, and prefixes of one for each key.
    metadata_keys: tuple[str, ...] = ()
    metadata_prefixes: tuple[str, ...] = ()
    # How the keys begin that the library itself adds to the metadata, with or without its prefix.
    internal_metadata: tuple[str, ...] = ()
    # When content is stripped, a span with a key that starts with one of `namespaces` keeps only numbers and the text
    # that is known to be harmless. `content_keys` go from every span, as the input and output keys do. In both lists
    # of keys, `*` stands for any text.
    namespaces: tuple[str, ...] = ()
    content_keys: tuple[str, ...] = ()
    harmless_keys: tuple[str, ...] = ()
    # Also looked for on every span: the arguments of an HTTP handler as JSON, and what a model call cost.
    request_keys: tuple[str, ...] = ()
    cost_keys: tuple[str, ...] = ("gen_ai.usage.cost",)
    # The log records that carry content, other than the conventions' own: their event name, or else their body.
    log_names: tuple[str, ...] = ()
    # Patterns for the words that a framework puts around the user's text in a prompt. Group 1 is that text.
    prompt_frames: tuple[str, ...] = ()
    # The tools whose one argument is an agent's answer, and how the framework describes them to the model.
    answer_tools: tuple[str, ...] = ()
    answer_tool_descriptions: tuple[str, ...] = ()
    # How the names of hand-offs begin. They are tools to the model, but often have neither a tool span nor a result.
    handoff_prefixes: tuple[str, ...] = ()
    # The tools that only end a run, and so are not listed among its calls.
    output_tools: tuple[str, ...] = ()
    # Completes the sentence "To record it, ...".
    capture_switch = "turn on content capture in the instrumentation library"
    # Why a span that `has_several_requests` has empty inputs, and the remedy.
    lost_inputs: str | None = None
    is_genai = True
    # Whether inputs and outputs are whatever the app passed and returned, as opposed to always text or messages.
    has_app_values = True
    # Whether a span with several model calls below it may hold the content of any one of them.
    may_be_stale = False
    # Whether a root is marked as successful whatever happens below it.
    never_fails = False
    # Whether a tool that ran may lack a span although others have one.
    loses_tool_spans = False

    def reads_scope(self, scope: str) -> bool:
        """Whether any span of this instrumentation scope can be in this dialect. Asked once for each scope."""
        return not self.scopes or scope.startswith(self.scopes)

    def matches(self, span: "Span") -> bool:
        """A closer look at a span that has one of the markers. Without markers, at every span."""
        return True

    def span_type(self, span: "Span") -> str:
        return self.types.get(str(span.get(self.type_key)), self.default_type)

    def attribute(self, key: str, value: Any) -> Any:
        """An attribute's value as the app set it."""
        return value

    def inputs(self, span: "Span") -> Any:
        return maybe_json(span.get(*self.input_keys))

    def outputs(self, span: "Span") -> Any:
        return maybe_json(span.get(*self.output_keys))

    def arguments(self, span: "Span") -> Any:
        """The inputs, without the wrapper that a decorator puts around a function's arguments."""
        value = span.inputs
        if not isinstance(value, dict) or not value or not value.keys() <= {"args", "kwargs"}:
            return value
        args, kwargs = value.get("args"), as_dict(value.get("kwargs"))
        return kwargs if not args or not isinstance(args, list) else [*args, kwargs] if kwargs else args

    def input_messages(self, span: "Span") -> list[Message]:
        return (parse_prompt if span.is_model_call else parse_messages)(self.arguments(span))

    def output_messages(self, span: "Span") -> list[Message]:
        value = whole(span.recorded_outputs)
        return parse_reply(value) if span.is_model_call else parse_messages(value, "assistant")

    def question(self, span: "Span") -> str | None:
        """The question in this span's inputs, if it is beyond doubt."""
        value = self.arguments(span)
        if value is not span.inputs and isinstance(value, list):  # positional arguments have no names to go by
            if not any(isinstance(item, str) and is_prose(item) for item in value):
                return next(filter(None, (named_question(item) for item in value if not isinstance(item, str))), None)
            return named_question(value[0] if len(value) == 1 else as_dict(value[-1]))
        return named_question(value)

    def own_question(self, span: "Span") -> str | None:
        """What this span alone was asked, in a library for which `question` also speaks for the spans beside it."""
        return None

    def answer(self, span: "Span") -> str | None:
        """The answer in this span's outputs, if it is beyond doubt."""
        return named_answer(whole(span.recorded_outputs))

    def question_hints(self, span: "Span") -> Iterable[str | None]:
        """Texts on this span that a prompt below it may have been made from, such as a template's variables."""
        if (request := span.get(*dialects.declared("request_keys"))) is not None:
            request = whole(from_json(request))
            prose = list(filter(is_prose, texts_in(request)))
            yield named_question(request) or (prose[0] if len(prose) == 1 else None)
        yield as_str(span.get(*_QUESTION_ATTRIBUTES))

    def documents(self, span: "Span") -> list[Document] | None:
        """What a retriever found: [] for nothing, None if the text was not recorded."""
        return parse_documents(whole(span.recorded_outputs))

    def retriever_outputs(self, span: "Span") -> Any:
        documents = self.documents(span)
        return whole(span.recorded_outputs) if documents is None else [item.to_dict() for item in documents]

    def tool_call(self, span: "Span") -> ToolCall | None:
        """The call that a TOOL span stands for, if any."""
        call = ToolCall(
            name=self._text(span, self.tool_name_keys) or span.name.removeprefix("execute_tool "),
            arguments=whole(tool_value(self.arguments(span))),
            result=tool_result(span.outputs),
            exception=span.exception,
            id=self._text(span, self.tool_id_keys),
            span=span,
        )
        self.correct_call(call, span)
        return call

    def correct_call(self, call: ToolCall, span: "Span") -> None:
        """Changes what the usual reading of a TOOL span gets wrong for this library."""

    def tools(self, span: "Span") -> Any:
        """The definitions of the tools that a model was offered, in any provider's shape."""
        return from_json(span.get(*self.tools_keys)) or as_dict(span.inputs).get("tools")

    def is_output_tool(self, span: "Span", name: str) -> bool:
        """Whether a model's call of this tool only hands over its structured answer."""
        return name in self.output_tools

    def hides_errors(self, span: "Span") -> bool:
        """`never_fails`, for a library in which that depends on the root."""
        return self.never_fails

    def has_several_requests(self, span: "Span") -> bool:
        """Whether the steps below this span were asked different things, so that no prompt is its question."""
        return False

    def gap(self, span: "Span", what: str) -> str | None:
        """Why the "input" or "output" cannot be told from what the library did record, and the remedy."""
        return self.lost_inputs if what == "input" and span.inputs == {} and self.has_several_requests(span) else None

    def is_aside(self, span: "Span") -> bool:
        """Whether this span, with all below it, is a chore of the framework's that answers nobody."""
        return False

    def also_answers(self, span: "Span") -> bool:
        """Whether this retriever is a service that writes the answer too, so that its model call is no side step."""
        return False

    def harmless_name(self, span: "Span") -> str | None:
        """What to call this span when content is stripped, if its own name quotes that content."""
        return None

    def opens_turn(self, span: "Span") -> bool:
        """Whether this span is one turn of a trace that holds a conversation. Only the last turn is read."""
        return False

    def is_label(self, key: str, value: str) -> bool:
        """Whether what this library wrote under a session or user key really names one."""
        return True

    def is_sequel(self, span: "Span") -> bool:
        """Whether this model span only adds the output to an earlier span of the same call."""
        return False

    def model(self, span: "Span") -> str | None:
        return self._text(span, self.model_keys)

    def usage(self, span: "Span") -> dict[str, int] | None:
        return token_usage(span.under("gen_ai.usage."))

    def cost(self, span: "Span") -> dict[str, float] | None:
        return costs(span.under("gen_ai.cost.") or {"total": span.get(*dialects.declared("cost_keys"))})

    def switch(self, span: "Span") -> str:
        """How to make the library that wrote this span record content."""
        return self.capture_switch

    def _text(self, span: "Span", keys: Iterable[str]) -> str | None:
        present = span.view.attributes
        for key in keys:
            if key in present and (value := as_str(span.get_attribute(key))):
                return value
        return None


def outermost_below(span: "Span", is_wanted: Callable[["Span"], bool]) -> Iterator["Span"]:
    """The wanted spans with no other above them, in order. Tools, retrievers and guardrails are not searched."""
    pending = span.children[::-1]
    while pending:
        step = pending.pop()
        if step.span_type in SIDE_STEPS:
            continue
        if is_wanted(step):
            yield step
        else:
            pending += step.children[::-1]


def template_question(variables: Any) -> str | None:
    return as_str(first_of(as_dict(variables), *QUESTION_KEYS))


def unflatten(flat: Mapping[str, Any]) -> list[dict[str, Any]]:
    """`{"0.a": x, "1.a": y}` as `[{"a": x}, {"a": y}]`. A missing index leaves no gap."""
    rows: dict[int, dict[str, Any]] = {}
    for key, value in flat.items():
        index, rest = _split_index(key)
        if index is not None:
            rows.setdefault(index, {})[rest] = value
    return [rows[index] for index in sorted(rows)]


def nested(row: Mapping[str, Any], prefix: str) -> list[dict[str, Any]]:
    """The list that is flattened under `prefix` in one row of another."""
    return unflatten({key[len(prefix) :]: value for key, value in row.items() if key.startswith(prefix)})


@lru_cache(maxsize=4096)
def _split_index(key: str) -> tuple[int | None, str]:
    index, _, rest = key.partition(".")
    return int(index) if index.isdecimal() and len(index) < 10 else None, rest
