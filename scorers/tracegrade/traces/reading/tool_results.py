"""Finds what a tool returned in the prompts that followed the model's request for it.

An id settles it where ids are unique. Some servers give none, or the tool's name, or start again from "call_0" in each
reply. There a result belongs to the round of requests that it follows, and within the round its place decides.
"""

from collections import Counter
from typing import Any, NamedTuple

from tracegrade.traces.messages import Message, ToolCall
from tracegrade.traces.parsing.react import with_observations
from tracegrade.traces.reading.calls import TWIN_WINDOW, ModelCall
from tracegrade.traces.values import maybe_json, whole


class _Round(NamedTuple):
    """The requests of one reply as a later prompt repeats them, and the results that follow."""

    requests: list[ToolCall]
    results: list[Message]


class ToolResults:
    """The results of the requests that a trace's model calls made."""

    def __init__(self, calls: list[ModelCall], requests: list[ToolCall]) -> None:
        self._calls = calls
        self._uses = Counter(request.id for request in requests)
        self._by_id: dict[int, dict[str | None, Message]] = {}
        self._by_place: dict[int, dict[int, Message]] = {}

    def of(self, request: ToolCall, number: int) -> Any:
        """The result of a request in the reply of the call with this index, or None."""
        call, found = self._calls[number], None
        if request.id and self._uses[request.id] == 1 and request.id not in self._among(call.prompt):
            in_prompts = (self._among(later.prompt).get(request.id) for later in self._later(number))
            # A span around a whole tool loop has the results in its own output.
            found = next(filter(None, in_prompts), None) or self._among(call.reply).get(request.id)
        if found is None:
            if number not in self._by_place:
                self._by_place[number] = self._in_round(number)
            found = self._by_place[number].get(id(request))
        text = None if found is None else found.content
        parsed = whole(maybe_json(text))
        return text if parsed is None else parsed

    def _later(self, number: int) -> list[ModelCall]:
        return self._calls[number + 1 : number + 1 + TWIN_WINDOW]

    def _among(self, messages: list[Message]) -> dict[str | None, Message]:
        """The results in a prompt or a reply, by the id of their request."""
        if id(messages) not in self._by_id:
            self._by_id[id(messages)] = {item.tool_call_id: item for item in messages if item.role == "tool"}
        return self._by_id[id(messages)]

    def _in_round(self, number: int) -> dict[int, Message]:
        """The result of each request of one reply, by the request's identity."""
        requests = self._calls[number].requests
        for distance, later in enumerate(self._later(number)):
            last = _last_round(with_observations(later.prompt))
            # A server that keeps the conversation is sent only the results.
            if last.results and (_repeats(last.requests, requests) if last.requests else distance == 0):
                return _pair(requests, last)
        return {}


def _last_round(prompt: list[Message]) -> _Round:
    requests: list[ToolCall] = []
    results: list[Message] = []
    for message in prompt:
        if message.role == "tool":
            results.append(message)
        elif message.role == "assistant":
            if results:
                requests, results = [], []
            requests += message.tool_calls
    return _Round(requests, results)


def _repeats(repeated: list[ToolCall], requests: list[ToolCall]) -> bool:
    return len(repeated) == len(requests) and all(
        one.name == other.name and (one.arguments == other.arguments or None in (one.arguments, other.arguments))
        for one, other in zip(repeated, requests, strict=True)
    )


def _pair(requests: list[ToolCall], last: _Round) -> dict[int, Message]:
    """Requests and results that look alike pair in order, and only if there are as many of each."""
    known = last.requests or requests  # a framework may have added ids since the reply
    by_id = {result.tool_call_id for result in last.results} <= {request.id for request in known}
    if not by_id and all(request.id for request in known) and all(result.tool_call_id for result in last.results):
        return {}  # the results of other requests
    by_name = {result.name for result in last.results} <= {request.name for request in known}
    asked: dict[object, list[ToolCall]] = {}
    given: dict[object, list[Message]] = {}
    for request, repeated in zip(requests, known, strict=True):
        asked.setdefault((by_id and repeated.id, by_name and repeated.name), []).append(request)
    for result in last.results:
        given.setdefault((by_id and result.tool_call_id, by_name and result.name), []).append(result)
    groups = [(group, given[key]) for key, group in asked.items() if len(group) == len(given.get(key, ()))]
    return {id(request): result for group, found in groups for request, result in zip(group, found, strict=True)}
