"""Work that a trace does after its reply was sent, such as giving the chat a title or updating a memory.

Time alone does not show it: a handler may return a stream, or only accept a job, and the answer then comes later. So
late work is set aside only where something before it reads as the reply.
"""

import re

from tracegrade.traces.graph import SpanGraph
from tracegrade.traces.parsing.repr_signs import is_repr
from tracegrade.traces.reading.calls import ModelCall
from tracegrade.traces.span import Span
from tracegrade.traces.span_types import SIDE_STEPS

_SERVER, _CLIENT = 2, 3
_SEND = b" http send"  # ASGI's span for each part of a response
_ACCEPTED = (202, "202")
_SENTENCE = re.compile(r"[.!。！][\W\d]{0,8}\Z")
_CHAT = re.compile(r"\b(chat|conversation|thread|session|dialog(ue)?|exchange)\b", re.IGNORECASE)
_TITLE = re.compile(r"\b(title|name (this|the))\b", re.IGNORECASE)
_CHORE = re.compile(r"\b(title|summar|memor|remember|follow-up|extract|classif|sentiment|evaluat|grade)", re.IGNORECASE)
_INSTRUCTION_LENGTH = 240
_TITLE_LENGTH = 100


def may_have_late_work(graph: SpanGraph) -> bool:
    """A quick look that clears the usual trace."""
    root, spans = graph.root, graph.spans
    if root is None or len(spans) < 2:
        return False
    end = root.view.end
    if spans[1].view.start > end:  # all the work began after the root had ended, so none of it follows a reply
        return False
    for span in spans:
        if span.view.end > end and span.dialect.is_genai:
            return True
    # Older ASGI instrumentation keeps the request's span open until its background tasks are done.
    return root.view.kind == _SERVER and not spans[-1].view.name.endswith(_SEND) and bool(_sends(graph, root))


def late_work(graph: SpanGraph, calls: list[ModelCall]) -> set[Span]:
    """The spans that ran after the reply. `calls` are those that could have answered."""
    path = graph.path_to(calls[0].spans[0] if calls else graph.spans[0])
    request = next((span for span in path if span.view.kind == _SERVER), path[0])
    if request.is_model_call or request.get("http.response.status_code", "http.status_code") in _ACCEPTED:
        return set()
    if isinstance(request.outputs, str) and is_repr(request.outputs):  # it returned a stream
        return set()
    sends = _sends(graph, request)
    sent = max((span.view.end for span in sends), default=request.view.end)
    # Spans below a client span that ended before the reply only look late, by another machine's clock.
    inside = graph.walk([request], lambda span: span.view.kind != _CLIENT or span.view.end > sent)
    late = set(graph.walk(span for span in inside if _is_late(span, sent) and _is_top(graph, span, sent)))
    late_calls = [call for call in calls if call.spans[0] in late]
    chores = (_CHORE.search(_instruction(call, calls[0])) for call in late_calls)
    reply = _reply_before(graph, calls, late) if late else None
    if reply is None:
        # The reply's text is lost, but the response was seen to end after a model had been called.
        is_lost = any(call.spans[0] not in late and not call.reply for call in calls)
        return late if is_lost and sends else set()
    if (sends and " " in reply) or _SENTENCE.search(reply) or all(chores):
        return late
    # Some servers' spans end when a stream begins. A few words before a whole sentence were then only a search query.
    is_answered_late = any(_SENTENCE.search((call.text or "").strip()) for call in late_calls)
    is_reply = request.view.kind == _SERVER and " " in reply and not reply.endswith("?")
    return late if is_reply and not is_answered_late else set()


def _sends(graph: SpanGraph, request: Span) -> list[Span]:
    parent = request.view.span_id
    return [s for s in graph.by_id.values() if s.view.name.endswith(_SEND) and s.view.parent_span_id == parent]


def _is_late(span: Span, sent: int) -> bool:
    """Whether nine tenths of a span follow the reply. A task may be started just before the handler returns."""
    view = span.view
    return view.end > sent and 10 * (sent - view.start) <= view.end - view.start


def _is_top(graph: SpanGraph, span: Span, sent: int) -> bool:
    """Whether late work begins here, and is not the rest of a step that was under way when the client left."""
    parent = graph.parents[span]
    if parent is None:
        return False
    return not _is_late(parent, sent) and (parent.view.end <= max(sent, span.view.start) or parent.view.kind == _SERVER)


def _reply_before(graph: SpanGraph, calls: list[ModelCall], late: set[Span]) -> str | None:
    if earlier := [call for call in calls if call.spans[0] not in late]:
        text = max(earlier, key=lambda call: call.end).text
    else:  # a cached or a canned reply
        steps = (span for span in graph.spans if span not in late and span.span_type not in SIDE_STEPS)
        text = next(filter(None, (span.dialect.answer(span) for span in steps)), None)
        text = text if text and _SENTENCE.search(text.strip()) else None
    return text and text.strip()


def gives_title(call: ModelCall, other: ModelCall) -> bool:
    """Whether a call names the chat in which another call answers, whenever it ran."""
    text = call.text
    if text is None or len(text) > _TITLE_LENGTH or _SENTENCE.search(text[-12:]) or not other.text:
        return False
    asked = _instruction(call, other)
    return bool(_TITLE.search(asked) and _CHAT.search(asked))


def _instruction(call: ModelCall, other: ModelCall) -> str:
    """How a call's prompt begins, apart from what another call got too: the user's words and the app's persona."""
    shared = "\n".join(message.content or "" for message in other.prompt)
    texts = (message.content for message in call.prompt if message.content and message.role in ("system", "user"))
    return next((text[:_INSTRUCTION_LENGTH] for text in texts if text not in shared), "")
