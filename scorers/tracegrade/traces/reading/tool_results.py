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
        self._own: dict[int, dict[str | None, Message]] = {}
        self._by_place: dict[int, dict[int, Message]] = {}

    def of(self, request: ToolCall, number: int) -> Any:
        """The result of a request in the reply of the call with this index, or None."""
        is_unique = request.id and self._uses[request.id] == 1 and request.id not in self._in_prompt(number)
        found = self._with_id(request.id, number) if is_unique else None
        if found is None:
            if number not in self._by_place:
                self._by_place[number] = self._in_round(number)
            found = self._by_place[number].get(id(request))
        text = None if found is None else found.content
        parsed = whole(maybe_json(text))
        return text if parsed is None else parsed

    def _later(self, number: int) -> range:
        return range(number + 1, min(number + 1 + TWIN_WINDOW, len(self._calls)))

    def _in_prompt(self, number: int) -> dict[str | None, Message]:
        if number not in self._by_id:
            self._by_id[number] = {
                item.tool_call_id: item for item in self._calls[number].prompt if item.role == "tool"
            }
        return self._by_id[number]

    def _with_id(self, call_id: str | None, number: int) -> Message | None:
        found = next(filter(None, (self._in_prompt(later).get(call_id) for later in self._later(number))), None)
        return found or self._in_reply(number).get(call_id)

    def _in_reply(self, number: int) -> dict[str | None, Message]:
        """A span around a whole tool loop has the results in its own output."""
        if number not in self._own:
            self._own[number] = {item.tool_call_id: item for item in self._calls[number].reply if item.role == "tool"}
        return self._own[number]

    def _in_round(self, number: int) -> dict[int, Message]:
        """The result of each request of one reply, by the request's identity."""
        requests = [request for message in self._calls[number].reply for request in message.tool_calls]
        for later in self._later(number):
            last = _last_round(with_observations(self._calls[later].prompt))
            # A server that keeps the conversation is sent only the results.
            if last.results and (_repeats(last.requests, requests) if last.requests else later == number + 1):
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
