"""What the user asked and what the app answered, written once for every dialect.

The app's own record wins: the outermost span with content above the first model call holds the inputs, and
the one above the last holds the outputs. Where its shape does not say which part is the question or the
answer, the model's messages decide. Tools, retrievers, guardrails and all below them are side steps, which
never answer. Where content is missing or cut, the result is None rather than some earlier text.
"""

import re
from collections.abc import Iterator
from typing import Any

from tracegrade.traces.calls import TWIN_WINDOW, ModelCall, model_calls
from tracegrade.traces.graph import SpanGraph, start_order
from tracegrade.traces.lazy import lazy
from tracegrade.traces.messages import Message, final_text, last_user_index, parse_messages, user_text
from tracegrade.traces.retrievals import Retrieval, retrievals
from tracegrade.traces.span import Span
from tracegrade.traces.span_types import SIDE_STEPS, SpanType
from tracegrade.traces.text import is_prose, named_answer, named_question, texts_in
from tracegrade.traces.values import Cut, as_dict, as_list, as_text, is_repr, maybe_json

_GUARD_NAME = re.compile(rb"guardrail|moderation", re.IGNORECASE)
_VERDICT = re.compile(
    r"\W*(yes|no|true|false|ok|(un)?safe|pass(ed)?|fail(ed)?|allow(ed)?|block(ed)?|approved?|reject(ed)?|flagged"
    r"|(in)?valid|(un)?grounded|clean|[\d.]+(/\d+)?)\W*(\n.*|(?<=[:-] ).*)?",
    re.IGNORECASE | re.DOTALL,
)
_VERDICT_FIELD = re.compile("safe|verdict|flag|score|pass|allow|block|valid|violat|grade|approv|^is_|^ok$")
_NEVER_ANSWER = (SpanType.RETRIEVER, SpanType.RERANKER, SpanType.EMBEDDING)


class Turn:
    def __init__(self, graph: SpanGraph) -> None:
        self.graph = graph

    @lazy
    def calls(self) -> list[ModelCall]:
        return model_calls(self.graph)

    @lazy
    def retrievals(self) -> list[Retrieval]:
        return retrievals(self.graph)

    @lazy
    def main_spans(self) -> list[Span]:
        """The spans outside side steps, parents first."""
        root = self.graph.root

        def is_main(span: Span) -> bool:
            return span is root or not (span.span_type in SIDE_STEPS or _GUARD_NAME.search(span.view.name))

        return [span for span in self.graph.walk(self.graph.tops, is_main) if is_main(span)]

    @lazy
    def main_calls(self) -> list[ModelCall]:
        main = set(self.main_spans)
        return [call for call in self.calls if main.issuperset(call.spans)]

    @lazy
    def first_call(self) -> ModelCall | None:
        return self.main_calls[0] if self.main_calls else None

    @lazy
    def last_call(self) -> ModelCall | None:
        """The call that gave the answer: the last, unless that only judges another."""
        calls = self.main_calls
        if len(calls) < 2:
            return self.first_call
        calls = sorted(calls, key=lambda call: call.end)[-TWIN_WINDOW:]
        while len(calls) > 1 and _is_verdict(calls[-1].text) and any(_judges(calls[-1], call) for call in calls[:-1]):
            calls.pop()
        return calls[-1]

    @lazy
    def input_span(self) -> Span | None:
        """The span whose inputs are the trace's."""
        root = self.graph.root
        if root is not None and root.recorded_inputs is not None:
            return root
        if self.first_call is None:
            candidates = self.main_spans + [retrieval.span for retrieval in self.retrievals]
        else:
            candidates = self.graph.path_to(self.first_call.spans[0]) + self.first_call.spans
        return next((span for span in candidates if span.recorded_inputs is not None), None)

    @lazy
    def output_span(self) -> Span | None:
        """The span whose outputs are the trace's, or the one that failed to give or to keep them."""
        root = self.graph.root
        if root is None or root.recorded_outputs is not None:
            return root
        if self.last_call is not None:
            candidates = self.graph.path_to(self.last_call.spans[0])[:-1] + self.last_call.spans
            return next((span for span in candidates if span.recorded_outputs is not None or _lost_outputs(span)), None)
        # With no model call to go by, the step that ended last gave the result.
        main = set(self.main_spans)

        def has_outputs(span: Span) -> bool:
            return span.recorded_outputs is not None or _lost_outputs(span)

        outermost = self.graph.walk(self.graph.tops, lambda span: span in main and not has_outputs(span))
        ends = [span for span in outermost if span in main and has_outputs(span)]
        return (
            root
            if _lost_outputs(root)
            else max(ends, key=lambda span: (span.view.end, start_order(span)), default=None)
        )

    @lazy
    def question(self) -> str | None:
        span = self.input_span
        if span is None or (span.is_model_call and user_text(span.input_messages)):
            return self._asked_of_model(span)
        if (question := span.dialect.question(span)) is not None:
            return question
        value = span.recorded_inputs
        prompted = self._asked_of_model(None)
        if isinstance(value, Cut):
            # Without the app's record, nothing shows that a prompt built after a search is the bare question.
            bare = not self.retrievals or prompted in self._queries()
            return prompted if bare and value.text[:1] != '"' else None
        texts = list(texts_in(span.dialect.arguments(span)))
        if prompted in texts:
            return prompted
        prose = [text for text in texts if is_prose(text)]
        if prompted is not None:
            used = [text for text in prose if text in prompted] or (prose if len(prose) == 1 else [])
            asking = [text for text in used if text.rstrip().endswith(("?", "？"))]
            return (asking or used)[-1] if len(used) == 1 or asking else prompted
        if parse_messages(value) or (span.is_model_call and self._has_messages(value)):
            return None
        if len(prose or texts) == 1:
            return (prose or texts)[0]
        searched = next((query for query in self._queries() if query in texts), None)
        if searched or not _has_data(value):
            return searched
        return as_text(value)

    @staticmethod
    def _has_messages(value: Any) -> bool:
        return isinstance(value, list) or "messages" in as_dict(value)

    def _asked_of_model(self, span: Span | None) -> str | None:
        """The user message of the first call, or the bare question inside it."""
        call = self.first_call
        text = user_text(span.input_messages if span else call.prompt if call else [])
        if text is None or call is None:
            return text
        inside = (bare for bare in self._bare_questions(call, text) if bare and bare in text)
        return next(inside, text)

    def _bare_questions(self, call: ModelCall, prompt: str) -> Iterator[str | None]:
        """Texts elsewhere in the trace that are the question, if the prompt was made from them."""
        for span in self.graph.path_to(call.spans[0])[-TWIN_WINDOW:] + call.spans[1:]:
            yield from span.dialect.question_hints(span)
        for retrieval in self.retrievals:
            # A query may be a few words out of the question, so it counts only where the prompt has more in it.
            if retrieval.span.view.start <= call.start and _is_stuffed(prompt, retrieval):
                yield _query(retrieval.span)
        # A classifier or a rewriter quotes the question that the answering call gets as it is.
        if self.last_call is not None and self.last_call is not call:
            later = user_text(self.last_call.prompt)
            if later and is_prose(later) and later.strip() != (call.text or "").strip():
                yield later

    def _queries(self) -> list[str]:
        return [query for retrieval in self.retrievals if (query := _query(retrieval.span))]

    @lazy
    def answer(self) -> str | None:
        span = self.output_span
        if span is None or (value := span.recorded_outputs) is None:
            return None
        if span.is_model_call and span.output_messages:
            return final_text(span.output_messages)
        if span.span_type in _NEVER_ANSWER:
            return None
        if (answer := span.dialect.answer(span)) is not None:
            return answer
        said = self.last_call.text if self.last_call and not span.failed else None
        if isinstance(value, Cut):
            return said if value.text[:1] != '"' else None
        if isinstance(value, str):
            return said if is_repr(value) else None
        if messages := span.output_messages or parse_messages(value, "assistant"):
            return _closing_text(value, messages)
        if said is not None and (maybe_json(said) == value or _holds(value, said)):
            return said
        if not _has_data(value) or (span.is_model_call and self._has_messages(value)):
            return said
        if said is not None and not any(map(is_prose, texts_in(value))) and not said.lstrip().startswith(("{", "[")):
            return said  # the app returned a status or a handle, and sent the text some other way
        return as_text(value)

    @lazy
    def history(self) -> list[Message]:
        """The system message and the turns before this one."""
        sources = [call.prompt for call in (self.last_call, self.first_call) if call]
        if (span := self.input_span) is not None:
            sources.append(span.input_messages)
        system = next(filter(None, ([m for m in found if m.role == "system" and m.content] for found in sources)), [])
        earlier = (self._before_question(messages) for messages in sources)
        return system + max(earlier, key=len, default=[])

    def _before_question(self, messages: list[Message]) -> list[Message]:
        question = self.question or "\0"
        asking = (i for i in range(len(messages) - 1, -1, -1) if messages[i].role == "user")
        end = next((i for i in asking if question in (messages[i].content or "")), last_user_index(messages))
        return [m for m in messages[: end or 0] if m.content and m.role in ("user", "assistant", "tool")]


def _lost_outputs(span: Span) -> bool:
    return span.failed or (span.view.dropped_attributes_count > 0 and span.dialect.is_genai)


def _query(retriever: Span) -> str | None:
    if (query := retriever.dialect.question(retriever)) is not None:
        return query
    texts = list(texts_in(retriever.dialect.arguments(retriever)))
    return next(filter(is_prose, texts), texts[0] if len(texts) == 1 else None)


def _is_stuffed(prompt: str, retrieval: Retrieval) -> bool:
    if retrieval.documents:
        return any(document.page_content[:60] in prompt for document in retrieval.documents)
    return "\n" in prompt.strip()


def _is_verdict(text: str | None) -> bool:
    if text is None:
        return False
    fields = as_dict(maybe_json(text.strip()))
    return any(map(_VERDICT_FIELD.search, fields)) or _VERDICT.fullmatch(text[:500]) is not None


def _judges(judge: ModelCall, other: ModelCall) -> bool:
    """Whether a call was shown another's answer in order to rule on it, or ran beside it."""
    answer = other.text
    if not answer or _is_verdict(answer):
        return False
    return judge.start < other.end or any(answer.strip() in (message.content or "") for message in judge.prompt)


def _closing_text(value: Any, messages: list[Message]) -> str | None:
    """The answer of an agent whose messages do not end in text."""
    if (structured := as_dict(value).get("structured_response")) is not None:
        return named_answer(structured) or as_text(structured)
    return messages[-1].content if messages[-1].role == "tool" else None


def _holds(value: Any, text: str, depth: int = 0) -> bool:
    """Whether the model's text is in a value, whole or as the chunks of a stream."""
    if isinstance(value, str):
        return value.strip() == text.strip()
    items = list(value.values()) if isinstance(value, dict) else as_list(value)
    if depth > 8 or not items:
        return False
    if isinstance(value, list) and len(items) > 1:
        chunks = [item if isinstance(item, str) else _chunk_text(item) for item in items]
        if "".join(chunks).strip() == text.strip():
            return True
    return any(_holds(item, text, depth + 1) for item in items)


def _chunk_text(chunk: Any) -> str:
    choice = as_dict(next(iter(as_list(as_dict(chunk).get("choices"))), None))
    text = as_dict(choice.get("delta")).get("content") or named_answer(chunk)
    return text if isinstance(text, str) else ""


def _has_data(value: Any, depth: int = 0) -> bool:
    """Whether a value holds anything but empty containers and reprs."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return depth > 8 or any(_has_data(item, depth + 1) for item in items)
    return named_question(value) is not None if isinstance(value, str) else value is not None
