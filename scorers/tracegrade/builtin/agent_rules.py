"""Checks of an agent's tool calls that need no model. Their rationales name tools, and never quote their content."""

import re
from collections import Counter
from fnmatch import fnmatchcase
from typing import Any, ClassVar, NamedTuple

from pydantic import Field

from tracegrade.assessments import AssessmentSource, Feedback
from tracegrade.builtin.tools import canonical
from tracegrade.errors import Skip
from tracegrade.scoring.base import BuiltInScorer
from tracegrade.scoring.case import Case
from tracegrade.traces import SpanType, ToolCall, Trace
from tracegrade.traces.values import maybe_json

# Most frameworks catch a tool's exception, and hand the model a sentence in place of the result.
_ERROR_TEXT = re.compile(
    r"""\s*(?:
        (?:(?-i:[\w.]+(?:Error|Exception))|exception|(?:(?:tool|mcp|encountered)\ )?error(?:\ -?\d+)?)(?::|\(["'])
      | error\ (?:calling|executing|invoking|running|occurred|while|when)\b
      | (?:an\ error\ occurred|i\ encountered\ an\ error)\b
      | (?:tool\ (?:execution|call)\ failed|failed\ to\ (?:invoke|execute|call)\ tool)\b
      | traceback\ \(most\ recent\ call\ last\)
      | <tool_use_error>
    )(?!\s*(?:none|null|0)\b)""",
    re.IGNORECASE | re.VERBOSE,
)
_RETRY_PROMPT = "Fix the errors and try again."  # how Pydantic AI ends one
_WRAPPERS = ("result", "response", "output", "content")
_FAILED = object()  # as an outcome. The messages of one error often differ, by a time or a request's id


class _Fault(NamedTuple):
    position: int  # of the call at fault, in `trace.tool_calls`
    rationale: str


class _ToolRule(BuiltInScorer):
    """Checks a trace's tool calls in code."""

    all_well: ClassVar[str]  # the rationale of a pass

    def fault(self, trace: Trace) -> _Fault | None:
        raise NotImplementedError

    def score_case(self, case: Case) -> Feedback:
        trace = case.need("trace")
        if not (calls := trace.tool_calls):
            raise Skip("no tool was called", "no_tool_calls")
        source = AssessmentSource("CODE", self.name)
        if (fault := self.fault(trace)) is None:
            return Feedback(self.name, True, source=source, rationale=self.all_well)
        call = calls[fault.position]
        metadata = {"tool": call.name} | ({"tool_span_id": call.span.span_id} if call.span else {})
        return Feedback(self.name, False, source=source, rationale=fault.rationale, metadata=metadata)


class NoToolErrors(_ToolRule):
    """Fails when a tool call failed, and no later call of that tool made it good."""

    name: str = "no_tool_errors"
    all_well: ClassVar[str] = "No tool call failed without being made good."

    def fault(self, trace: Trace) -> _Fault | None:
        calls = trace.tool_calls
        if not any(map(_has_run, calls)):
            raise Skip("the tools have no spans, and their results were not recorded", "content_not_captured")
        failed = list(map(has_failed, calls))
        if not any(failed):
            return None
        keys, replies = list(map(_key, calls)), _replies_that_asked(trace)

        def is_retry(later: int, earlier: int) -> bool:
            """Other arguments are a correction only if the agent could know of the error when it chose them."""
            if keys[later] == keys[earlier]:
                return True
            first, second = calls[earlier].span, calls[later].span
            if first and second and first.start_time_ns < second.start_time_ns < first.end_time_ns:
                return False
            return replies.get(keys[later], set()).isdisjoint(replies.get(keys[earlier], ()))

        unmended: dict[str, list[int]] = {}
        for position, call in enumerate(calls):
            if failed[position]:
                unmended.setdefault(call.name, []).append(position)
            elif call.name in unmended and _has_run(call):
                unmended[call.name] = [one for one in unmended[call.name] if not is_retry(position, one)]
        if not (left := sorted(position for positions in unmended.values() for position in positions)):
            return None
        more = f" So it is with {len(left) - 1} more." if len(left) > 1 else ""
        which = f"Call {left[0] + 1} of {len(calls)}, to {calls[left[0]].name},"
        return _Fault(left[0], f"{which} failed, and no later call made it good.{more}")


class _Streak(NamedTuple):
    """One call that has had the same outcome each time."""

    outcome: Any
    length: int
    start: int
    news: int  # how many calls had brought something new by its last repeat


class NoToolLoops(_ToolRule):
    """Fails when one call is made `repeats` times with the same outcome, and never gets further."""

    name: str = "no_tool_loops"
    repeats: int = Field(default=3, ge=2)
    all_well: ClassVar[str] = "No call was repeated without progress."

    def fault(self, trace: Trace) -> _Fault | None:
        calls = trace.tool_calls
        has_results = any(call.result is not None for call in calls)  # and so None is what a tool returned
        unreadable: Counter[str] = Counter()
        seen: set[tuple[Any, ...]] = set()
        streaks: dict[tuple[Any, ...], _Streak] = {}
        loops: dict[tuple[Any, ...], _Streak] = {}
        for position, call in enumerate(calls):
            failed = has_failed(call)
            if call.arguments is None or not (failed or has_results):
                unreadable[call.name] += 1
                continue
            key, outcome = (_agent_of(call), *_key(call)), _FAILED if failed else canonical(call.result)
            last = streaks.get(key)
            if not failed:
                seen.add((key, outcome))
                if last and last.outcome != outcome:
                    loops.pop(key, None)  # it was polling or retrying, and has got further
            # To look something up again between other work is no loop. To run into one error again always is.
            if last and last.outcome == outcome and (failed or last.news == len(seen)):
                streaks[key] = last._replace(length=last.length + 1)
            else:
                streaks[key] = _Streak(outcome, 1, position, len(seen))
            if streaks[key].length >= self.repeats:
                loops[key] = streaks[key]
        if loops:
            loop = min(loops.values(), key=lambda streak: streak.start)
            ending = "failed each time" if loop.outcome is _FAILED else "gave the same result each time"
            how = f"was called {loop.length} times with the same arguments, from call {loop.start + 1} of {len(calls)}"
            return _Fault(loop.start, f"{calls[loop.start].name} {how}, and {ending}.")
        made = Counter(call.name for call in calls)
        if any(made[name] >= self.repeats for name in unreadable):
            raise Skip("the arguments or results of repeated tool calls were not recorded", "content_not_captured")
        return None


class AllowedTools(_ToolRule):
    """Fails when a tool is called that `tools` does not list. A `*` in a name stands for any text."""

    name: str = "allowed_tools"
    tools: list[str]
    all_well: ClassVar[str] = "Every tool that was called is allowed."

    def fault(self, trace: Trace) -> _Fault | None:
        names = [call.name for call in trace.tool_calls]
        if others := [name for name in dict.fromkeys(names) if not self._allows(name)]:
            return _Fault(names.index(others[0]), f"These tools are not allowed: {', '.join(others)}.")
        return None

    def _allows(self, name: str) -> bool:
        return name in self.tools or any("*" in pattern and fnmatchcase(name, pattern) for pattern in self.tools)


def has_failed(call: ToolCall) -> bool:
    return call.exception is not None or _is_error(call.result)


def _is_error(result: Any, depth: int = 0) -> bool:
    """Whether a tool's result says that there is none."""
    if isinstance(result, str):
        if _ERROR_TEXT.match(result[:200]) or result.rstrip().endswith(_RETRY_PROMPT):
            return True
        result = maybe_json(result)
    if not isinstance(result, dict):
        return False
    if len(result) == 1 and next(iter(result)) in _WRAPPERS:
        return depth < 3 and _is_error(next(iter(result.values())), depth + 1)
    if any(result.get(flag) is True for flag in ("isError", "is_error")) or result.get("status") == "error":
        return True
    if any(result.get(flag) is False for flag in ("success", "ok")):
        return True
    error = result.get("error")  # a number may be a margin of error
    return error is True or (isinstance(error, str | dict) and bool(error))


def _has_run(call: ToolCall) -> bool:
    return call.span is not None or call.result is not None


def _key(call: ToolCall) -> tuple[str, str]:
    return call.name, canonical(call.arguments or {})


def _agent_of(call: ToolCall) -> str:
    """Several agents may each need the same thing once."""
    span = call.span
    while span is not None and span.span_type != SpanType.AGENT:
        span = span.parent
    return span.name if span else ""


def _replies_that_asked(trace: Trace) -> dict[tuple[str, str], set[int]]:
    """For each call, the model's replies that asked for it."""
    replies = [
        message.tool_calls for span in trace.data.spans if span.is_model_call for message in span.output_messages
    ]
    asked: dict[tuple[str, str], set[int]] = {}
    for number, requests in enumerate(replies):
        for request in requests:
            asked.setdefault(_key(request), set()).add(number)
    return asked
