"""Finds this turn's user message.

The app's own inputs win where their shape or names say which part it is. Otherwise the first prompt decides: the
question is the input that the prompt was made from, or else the prompt's last user message. A data set's row
has no prompt, so only its inputs count.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from tracegrade.text import as_text
from tracegrade.traces.dialects import declared
from tracegrade.traces.messages import Message, last_user_index, parse_messages, user_text
from tracegrade.traces.parsing.repr_fields import read_repr
from tracegrade.traces.parsing.repr_signs import Repr, is_repr, repr_degree
from tracegrade.traces.reading.calls import TWIN_WINDOW, ModelCall
from tracegrade.traces.reading.main_path import MainPath
from tracegrade.traces.reading.state import HISTORY_KEYS, is_state, this_turn
from tracegrade.traces.retrievals import Retrieval
from tracegrade.traces.span import Span
from tracegrade.traces.span_types import SIDE_STEPS, SpanType
from tracegrade.traces.text import (
    QUESTION_KEYS,
    has_data,
    is_asking,
    is_conversation,
    is_prose,
    named_question,
    request_text,
    texts_in,
)
from tracegrade.traces.values import Cut, as_dict, as_str, maybe_structure, to_plain

_STRUCTURES = ("{", '[{"', "[{'")
_MAX_CANDIDATES = 256
_CONVERSATION_KEYS = (*QUESTION_KEYS, *sorted(HISTORY_KEYS))


def find_question(main: MainPath) -> str | None:
    if main.is_evaluation:
        return None
    span = main.input_span
    if span is None or (span.is_model_call and user_text(span.input_messages)):
        return _asked_of_model(main, span)
    question = span.dialect.question(span)
    if question is not None and not question.startswith(_STRUCTURES) and not repr_degree(question):
        return question
    if span.dialect.has_several_requests(span):
        return question
    prompted = _asked_of_model(main, None)
    value = span.recorded_inputs
    if question is None:
        if prompted and "\n" in prompted and (named := _named_in_repr(value)) and named in prompted:
            return named
        arguments = span.dialect.arguments(span)
    else:
        # Either the user sent code or JSON, or the library wrote the app's arguments as if they were a message.
        if question in prompted if prompted else span.is_model_call:
            return question
        if degree := repr_degree(question):
            return question if prompted is None and degree is Repr.POSSIBLE else prompted
        value = arguments = maybe_structure(question)
        if isinstance(value, str):
            return question
        if (named := named_question(value)) is not None:
            return named
    if isinstance(value, Cut):
        # The app's inputs were cut. A prompt that was built after a search may hold documents beside the question.
        is_bare = not main.retrievals or prompted in _queries(main)
        sent = user_text(main.first_call.prompt) if main.first_call else None
        return prompted if is_bare and value.is_structure and not value.also_cut(sent) else None
    if not span.dialect.has_app_values and value is span.recorded_inputs:
        return prompted
    texts = list(islice(texts_in(arguments), _MAX_CANDIDATES))
    prose = [text for text in texts if is_prose(text)]
    if prompted is not None:
        if prompted in texts:
            return prompted
        used = [text for text in prose if text in prompted] or _reworded(main, prose)
        asking = [text for text in used if is_asking(text)]
        if asking:
            return asking[-1]
        # A prompt that was filled with several of the inputs says more than any one of them.
        is_form = not main.retrievals and any(_is_filled_in(text, prompted, used) for text in texts)
        return used[0] if len(used) == 1 and not is_form else prompted
    if parse_messages(value) or is_conversation(value) or (span.is_model_call and isinstance(value, list)):
        return None
    if main.first_call is not None and not prose:  # the question was in the prompt, which is lost
        return None
    if searched := next((query for query in _queries(main) if query in texts), None):
        return prose[0] if len(prose) == 1 else searched
    if is_state(value):
        return prose[0] if len(prose) == 1 and is_asking(prose[0]) else None
    if len(prose or texts) == 1:
        return (prose or texts)[0]
    return (question or as_text(value)) if has_data(value) else None


def _named_in_repr(inputs: Any) -> str | None:
    """The question in a typed request that was recorded as its repr, alone or as one of a function's arguments."""
    texts = filter(None, map(as_str, inputs.values() if isinstance(inputs, dict) else [inputs]))
    return next(filter(None, (named_question(read_repr(text)) for text in texts if is_repr(text))), None)


def _reworded(main: MainPath, prose: list[str]) -> list[str]:
    """The app's only text, if the prompt may be a rewording of it. A name or the agent's persona does not count."""
    if len(prose) != 1 or is_asking(text := prose[0]) or text in _queries(main):
        return prose if len(prose) == 1 else []
    prompt = main.first_call.prompt if main.first_call else []
    is_persona = any(message.role == "system" and text in (message.content or "") for message in prompt)
    return [] if is_persona or (text.istitle() and text.count(" ") < 3) else prose


def _is_filled_in(word: str, prompt: str, used: list[str]) -> bool:
    return len(word) > 2 and word.isalpha() and word in prompt and not any(word in text for text in used)


def _asked_of_model(main: MainPath, span: Span | None) -> str | None:
    return unframed(_in_prompt(main, span))


def unframed(prompt: str | None) -> str | None:
    """The user's text without a framework's words around it, which any model client's span may have recorded."""
    found = _any_of(declared("prompt_frames")).match(prompt) if prompt else None
    return (found and found[found.lastindex or 0]) or prompt


@lru_cache(maxsize=1)
def _any_of(frames: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(frames), re.DOTALL)


def _in_prompt(main: MainPath, span: Span | None) -> str | None:
    """The user message of the first call, or the bare question inside it."""
    if span is not None and len(main.graph.by_id) == 1:
        text = user_text(span.input_messages)
        return next((hint for hint in span.dialect.question_hints(span) if hint and text and hint in text), text)
    call = main.first_call
    text = user_text(span.input_messages if span else call.prompt if call else [])
    if text is None or call is None:
        return text
    return next((bare for bare in _bare_questions(main, call, text) if bare and bare in text), text)


def _bare_questions(main: MainPath, call: ModelCall, prompt: str) -> Iterator[str | None]:
    """Texts elsewhere in the trace that are the question, if the prompt was made from them."""
    for span in main.graph.path_to(call.spans[0])[-TWIN_WINDOW:] + call.spans[1:]:
        yield from span.dialect.question_hints(span)
    for retrieval in main.retrievals[:TWIN_WINDOW]:
        # A query may be a few words out of the question, so it counts only where the prompt has more in it.
        if retrieval.span.view.start <= call.start and _is_stuffed(prompt, retrieval):
            yield _query(retrieval.span)
    if "\n" in prompt.strip():
        earlier = (span for span in main.graph.spans[:TWIN_WINDOW] if span.view.end <= call.start)
        yield from filter(None, map(_question_of_step, earlier))
    # A classifier or a rewriter quotes the question that the answering call gets as it is.
    last = main.last_call
    if last is not None and last is not call and not call.requests:
        later = user_text(last.prompt)
        if later and is_prose(later) and later.strip() != (call.text or "").strip():
            yield later


def _question_of_step(span: Span) -> str | None:
    """Where no retriever is traced, the question still passes through the step that embeds or prepares it."""
    if span.span_type == SpanType.EMBEDDING:
        texts = list(texts_in(span.inputs))
        text = named_question(span.inputs) or (texts[0] if len(texts) == 1 else None)
    else:
        is_named = not span.is_model_call and span.span_type not in SIDE_STEPS and isinstance(span.inputs, dict)
        text = span.dialect.question(span) if is_named else None
    return text if text and is_prose(text) else None


def _queries(main: MainPath) -> list[str]:
    return [query for retrieval in main.retrievals[:TWIN_WINDOW] if (query := _query(retrieval.span))]


def _query(retriever: Span) -> str | None:
    if (query := retriever.dialect.question(retriever)) is not None:
        return query
    texts = list(texts_in(retriever.dialect.arguments(retriever)))
    return next(filter(is_prose, texts), texts[0] if len(texts) == 1 else None)


def _is_stuffed(prompt: str, retrieval: Retrieval) -> bool:
    if retrieval.documents:
        return any(document.page_content[:60] in prompt for document in retrieval.documents)
    return "\n" in prompt.strip()


def find_history(main: MainPath, question: str | None) -> list[Message]:
    """The system message and the turns before this one."""
    sources = [call.prompt for call in (main.last_call, main.first_call) if call]
    if main.input_span is not None:
        sources.append(main.input_span.input_messages)
    systems = ([message for message in found if message.role == "system" and message.content] for found in sources)
    earlier = (_earlier_turns(question, messages) for messages in sources)
    return next(filter(None, systems), []) + max(earlier, key=len, default=[])


def _earlier_turns(question: str | None, messages: list[Message]) -> list[Message]:
    asking = (index for index in reversed(range(len(messages))) if messages[index].role == "user")
    end = next((i for i in asking if question and question in (messages[i].content or "")), last_user_index(messages))
    return [item for item in messages[: end or 0] if item.content and item.role in ("user", "assistant", "tool")]


def row_question(inputs: Any) -> str:
    """Of a conversation, the last user turn, as in a trace. Otherwise the lone field, or else all of the inputs."""
    lone = _lone(inputs)
    if isinstance(lone, str) and not lone.startswith(("[", "{")):
        return lone
    value = _plain(inputs)
    if not _conversation(value):
        return _instructions(_lone(value)) or (lone if isinstance(lone, str) else request_text(inputs))
    latest = this_turn(value) or value
    asked = [message.content for message in _conversation(latest) if message.role == "user"]
    if not asked:  # the conversation was all history, and another field is this turn
        return row_question(latest)
    return named_question(latest) or asked[-1] or request_text(latest)


def row_history(inputs: Any, question: str | None) -> list[Message]:
    """The system message and the turns before this one."""
    messages = _conversation(_plain(inputs))
    system = [message for message in messages if message.role == "system" and message.content]
    if all(question != message.content for message in messages) and messages and messages[-1].role == "assistant":
        messages = [*messages, Message("user", question)]  # another field held it
    return system + _earlier_turns(question, messages)


def _instructions(value: Any) -> str | None:
    """A prompt may put its whole task in system messages, as many of OpenAI Evals do."""
    messages = parse_messages(value) if isinstance(value, list) else []
    if any(message.role != "system" for message in messages):
        return None
    return "\n\n".join(message.content for message in messages if message.content)


def _lone(inputs: Any) -> Any:
    return next(iter(inputs.values())) if isinstance(inputs, dict) and len(inputs) == 1 else inputs


def _plain(inputs: Any) -> Any:
    lone = _lone(inputs)
    return maybe_structure(lone) if isinstance(lone, str) else to_plain(inputs)


def _conversation(value: Any) -> list[Message]:
    """Messages under another name, beside other fields, are material to work on, such as a transcript to sum up."""
    for candidate in (value, _lone(value), *map(as_dict(value).get, _CONVERSATION_KEYS)):
        messages = parse_messages(candidate) if isinstance(candidate, dict | list) else []
        if any(message.role == "user" for message in messages):
            return messages
    return []
