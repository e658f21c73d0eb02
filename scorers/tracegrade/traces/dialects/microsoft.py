"""Microsoft's Semantic Kernel, AutoGen, Agent Framework, GitHub Copilot's command line, and Prompt flow."""

import re
from collections.abc import Iterator
from typing import Any

from tracegrade.traces import Dialect, Document, Message, Span, SpanType
from tracegrade.traces.dialects.base import token_usage
from tracegrade.traces.dialects.genai import OUTPUT, GenAi, if_any_content
from tracegrade.traces.dialects.openinference import without_prefix
from tracegrade.traces.documents import parse_documents
from tracegrade.traces.messages import final_text, parse_messages, user_text
from tracegrade.traces.parsing.repr_fields import read_repr
from tracegrade.traces.values import as_dict, as_list, as_str, from_json, maybe_json

_MODEL = "gen_ai.request.model"
_AGENT_INPUT, _AGENT_OUTPUT = "gen_ai.agent.invocation_input", "gen_ai.agent.invocation_output"
_ARGUMENTS = "gen_ai.tool.call.arguments"
_CONTENT_REPR = r"\[*\w+Content\("
_TOOL_LOOP = b"AutoFunctionInvocationLoop"
# A first sentence that announces a search, with more text after it.
_PREAMBLE = (
    r"(?i)\s*((sure|ok(ay)?|certainly|of course|absolutely|great|alright|got it)\W+)?(first,? )?"
    r"((let me|let's|i'll|i will|i'm going to|i am going to|i need to) (\w+ ){0,5}?"
    r"(check|look|search|find|fetch|get|retrieve|query|pull|call|run|use|calculate|verify|see|try)\b"
    r"|(one|just a|give me a) (moment|second|sec)\b|one more check|(please )?(wait|hold on)[,.!]"
    r"|(checking|searching|fetching|looking up) (the|that|this|your|for|now)\b).*?[.!:…]\s*\w"
)
# Where one reply ends and the next begins with no space between them.
_SEAM = r"[a-z][.!?:…]+(?:[A-Z][a-z' ]|\d+[ :]|#+ |\*\*\w)"
_FIRST_WORDS = (
    "I|It|Its|The|This|That|These|There|They|Here|You|Your|We|Our|Yes|No|An?|In|On|At|As|Based|According|Sorry|"
    "Unfortunately|Currently|Today|Es|Der|Die|Das|Ich|Sie|Hier|Ja|Nein|Le|La|Les|Il|Je|Voici|El|Los|Las|O|Os"
)
# Text in which a full stop or a colon joins the parts of a name: code, an address, or a dotted name in a sentence.
_CODE = (
    r"(?s)```.*?```|`[^`\n]*`|\b\w{2,8}://\S+|\b\w+(\.\w+)+\(|\b[A-Za-z]\w+(\.[A-Za-z]\w+){2,}"
    rf"|\b\w+\.[A-Z][a-z]+[A-Z]\w*|\b[A-Z]\w+\.(?!(?:{_FIRST_WORDS})\b)[A-Z]\w+"
)
# What shows a template around the user's words: several lines, or a label such as "Question:".
_TEMPLATE = r"\n|[^\W\d]: "


class AgentFramework(GenAi):
    """Agent Framework's spans, in Python and in .NET."""

    name = "Microsoft Agent Framework"
    scopes = ("agent_framework", "Experimental.Microsoft.Agents", "Experimental.Microsoft.Extensions.AI")
    capture_switch = "set ENABLE_SENSITIVE_DATA=true, or EnableSensitiveData in .NET"

    def is_label(self, key: str, value: str) -> bool:
        # With the Responses API, the conversation's id is that of the previous response, and so new on each call.
        return not value.startswith("resp_")


class AutoGen(GenAi):
    """AutoGen's agents and tools, which have no switch for content."""

    name = "AutoGen"
    scopes = ("autogen-core",)
    capture_switch = "instrument the model's client as well, since AutoGen's agent spans never hold messages"


class SemanticKernel(GenAi):
    """Semantic Kernel's agents, model calls and tools."""

    name = "Semantic Kernel"
    scopes = ("semantic_kernel", "Microsoft.SemanticKernel")
    types = {
        **GenAi.types,
        **dict.fromkeys(("chat.completions", "chat.streaming_completions"), SpanType.LLM),
        **dict.fromkeys(("text.completions", "text.streaming_completions", "text_completions"), SpanType.LLM),
    }
    content_keys = (_AGENT_INPUT, _AGENT_OUTPUT)
    capture_switch = (
        "set SEMANTICKERNEL_EXPERIMENTAL_GENAI_ENABLE_OTEL_DIAGNOSTICS_SENSITIVE=true and, in Python, "
        "export the INFO records of the logger semantic_kernel here as well"
    )

    def inputs(self, span: Span) -> Any:
        return _messages(span.get(_AGENT_INPUT)) or super().inputs(span)

    def outputs(self, span: Span) -> Any:
        if span.span_type != SpanType.AGENT:
            return super().outputs(span)
        # A streaming agent joins what the model said before its tools with the answer.
        calls = _model_calls(span)
        if calls and calls[-1].outputs is not None and not span.failed:
            return calls[-1].outputs
        messages = _messages(span.get(_AGENT_OUTPUT)) or super().outputs(span)
        text = final_text(parse_messages(messages))
        return None if text == "" or _is_joined(span, text) else messages

    def gap(self, span: Span, what: str) -> str | None:
        loop = span.parent
        agent = loop.parent if loop is not None and loop.view.name == _TOOL_LOOP else None
        if what != "output" or agent is None:
            return super().gap(span, what)
        if not _is_joined(agent, final_text(parse_messages(_messages(agent.get(_AGENT_OUTPUT, OUTPUT))))):
            return None
        return (
            "the agent's output seems to join what the model said before its tools with the answer, as a stream's "
            "does. To tell them apart, export the INFO records of the logger semantic_kernel here as well"
        )

    def event_message(self, role: str, body: dict[str, Any]) -> dict[str, Any]:
        message = super().event_message(role, body)
        # .NET lists a choice's calls beside its message.
        return message | {"tool_calls": body["tool_calls"]} if body.get("tool_calls") else message

    def usage(self, span: Span) -> dict[str, int] | None:
        return super().usage(span) or token_usage(span.under("gen_ai.response."))


class SemanticKernelPrompt(SemanticKernel):
    """Every kernel function is recorded as a tool, also the prompt that the app itself invoked."""

    markers = ("gen_ai.tool.name",)
    has_app_values = True
    lost_inputs = (
        "Semantic Kernel recorded what seems to be a filled template, but not its arguments, so the question "
        "cannot be told. Upgrade it, or record the question on a span around the call"
    )

    def matches(self, span: Span) -> bool:
        return not _is_requested(span) and _runs_a_model(span)

    def span_type(self, span: Span) -> str:
        return SpanType.CHAIN

    def inputs(self, span: Span) -> Any:
        # The empty inputs keep the filled template below from standing in for them.
        return from_json(span.get(_ARGUMENTS)) or ({} if self.has_several_requests(span) else None)

    def has_several_requests(self, span: Span) -> bool:
        """Whether the arguments are unknown, and the prompt is seen to hold more than the user's words."""
        if _ARGUMENTS in span.view.attributes or not (calls := _model_calls(span)) or calls[0].inputs is None:
            return False
        first = span.children[0]
        if "gen_ai.tool.name" in first.view.attributes and first.view.start < calls[0].view.start:
            return True  # the template called a function
        return re.search(_TEMPLATE, (user_text(calls[0].input_messages) or "").strip()) is not None

    def outputs(self, span: Span) -> Any:
        result = maybe_json(span.get("gen_ai.tool.call.result"))
        text = "".join(map(str, result)) if isinstance(result, list) else as_str(result)
        if text is None or not re.match(_CONTENT_REPR, text):
            return result
        # Python writes the repr of the model's reply, which is needed only if its log record did not come.
        calls = _model_calls(span)
        if calls and calls[-1].outputs is not None:
            return None
        pieces = list(_texts(read_repr(f"reply={text}").get("reply")))
        return "".join(piece for attempt, piece in pieces if attempt == pieces[-1][0]) or None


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


class PromptFlow(Dialect):
    """A flow, a function, a retrieval or a model call of Prompt flow, whose keys have no namespace."""

    name = "Prompt flow"
    markers = ("span_type",)
    type_key = "span_type"
    types = {"LLM": SpanType.LLM, "Embedding": SpanType.EMBEDDING, "Retrieval": SpanType.RETRIEVER}
    model_keys = ("llm.response.model",)
    capture_switch = "leave inputs and output on the spans that the app exports"
    default_type = SpanType.CHAIN

    def matches(self, span: Span) -> bool:
        return bool(span.get("framework") == "promptflow")

    def inputs(self, span: Span) -> Any:
        return from_json(span.get("inputs"))

    def outputs(self, span: Span) -> Any:
        value = from_json(span.get("output"))
        if not span.name.startswith("Iterated("):
            return value
        # The span that drains a generator has the list of its items, encoded a second time.
        items = maybe_json(value)
        is_text = isinstance(items, list) and all(isinstance(item, str) for item in items)
        return ("".join(items) or None) if is_text else items

    def documents(self, span: Span) -> list[Document] | None:
        found = [without_prefix(row, "document.") for row in as_list(from_json(span.get("retrieval.documents")))]
        return parse_documents(found) if found else super().documents(span)

    def usage(self, span: Span) -> dict[str, int] | None:
        return token_usage(span.under("llm.usage."))


def _texts(content: Any) -> Iterator[tuple[Any, str]]:
    """The text in a message's fields, or in the lists of them that a stream gives, with its round of the tool loop."""
    for inner in as_list(content):
        yield from _texts(inner)
    fields = as_dict(content)
    for item in map(as_dict, as_list(fields.get("items"))):
        if item.get("content_type") == "text":
            yield fields.get("function_invoke_attempt"), as_str(item.get("text")) or ""


def _is_joined(agent: Span, text: str | None) -> bool:
    """Nothing in the spans says that an agent streamed, so only its text can show it."""
    if text is None or len(_model_calls(agent)) < 2:
        return False
    return bool(re.match(_PREAMBLE, text) or re.search(_SEAM, re.sub(_CODE, " ", text)))


def _messages(recorded: Any) -> Any:
    messages = from_json(recorded)
    return if_any_content([messages] if as_dict(messages) else as_list(messages))


def _steps(span: Span) -> list[Span]:
    return [step for child in span.children for step in (child.children if child.view.name == _TOOL_LOOP else [child])]


def _model_calls(span: Span) -> list[Span]:
    return [step for step in _steps(span) if _MODEL in step.view.attributes]


def _runs_a_model(function: Span) -> bool:
    """Itself, or through an agent or a function that it invokes."""
    return any(_MODEL in step.view.attributes or _model_calls(step) for step in _steps(function))


def _is_requested(function: Span) -> bool:
    """Whether a model asked for this function. Only Python records the call's id."""
    around = [function.parent, function.parent.children[0]] if function.parent else []
    return "gen_ai.tool.call.id" in function.view.attributes or any(_MODEL in span.view.attributes for span in around)
