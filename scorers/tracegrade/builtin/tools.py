"""Judges of an agent's tool calls."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec

from tracegrade.errors import ConfigError, Skip
from tracegrade.judges.base import Plan, YesNoJudge, decided_in_code
from tracegrade.judges.prompts import evidence, questions
from tracegrade.judges.prompts.layout import Question
from tracegrade.judges.prompts.questions import call_fields
from tracegrade.scoring.case import Case


class ToolCallEfficiency(YesNoJudge):
    """Are there no repeated, needless or mergeable calls?"""

    name: str = "tool_call_efficiency"

    def question(self, case: Case) -> Question:
        trace = case.need("trace")
        return questions.efficient(case.need("question"), trace.tool_calls, trace.available_tools)


class ToolCallCorrectness(YesNoJudge):
    """Do the calls suit the request or, given `expected_tool_calls`, match those?"""

    name: str = "tool_call_correctness"
    should_exact_match: bool = False
    should_consider_ordering: bool = False

    def check_ready(self) -> None:
        if not self.should_exact_match:
            super().check_ready()

    def declared_models(self) -> set[str]:
        return set() if self.should_exact_match else super().declared_models()

    def _needs_expectations(self) -> bool:
        return self.should_exact_match

    def plan(self, case: Case) -> Plan:
        if not self.should_exact_match:
            return super().plan(case)
        if (expected := _expected_calls(case)) is None:
            raise Skip("no expectations: an exact match needs expected_tool_calls", "no_expectations")
        return decided_in_code(
            self, *_match(case.need("trace").tool_calls, expected, ordered=self.should_consider_ordering)
        )

    def question(self, case: Case) -> Question:
        trace = case.need("trace")
        return questions.right_calls(
            case.need("question"),
            trace.tool_calls,
            trace.available_tools,
            _expected_calls(case),
            arguments=True,
            order=self.should_consider_ordering,
        )


def _expected_calls(case: Case) -> list[dict[str, Any]] | None:
    if (label := evidence.expectations(case).get("expected_tool_calls")) is None:
        return None
    calls = [call_fields(call, "name", "arguments") for call in label] if isinstance(label, list | tuple) else [{}]
    if not all("name" in call for call in calls):
        raise ConfigError('expected_tool_calls must be a list such as [{"name": "search", "arguments": {"q": "x"}}].')
    return calls


def _match(made: Sequence[Any], expected: list[dict[str, Any]], *, ordered: bool) -> tuple[bool, str]:
    with_arguments = all("arguments" in call for call in expected)
    if with_arguments and any(
        call.arguments is None and call.name == other["name"] and other["arguments"]
        for call in made
        for other in expected
    ):
        raise Skip("the arguments of a tool call were not recorded", "content_not_captured")

    def spelled(name: str, arguments: Any) -> str:
        return f"{name}({canonical(arguments or {})})" if with_arguments else name

    ours = [spelled(call.name, call.arguments) for call in made]
    theirs = [spelled(call["name"], call.get("arguments")) for call in expected]
    differences = {"Missing": Counter(theirs) - Counter(ours), "Not expected": Counter(ours) - Counter(theirs)}
    if any(differences.values()):
        return False, " ".join(
            f"{kind}: {', '.join(calls.elements())}." for kind, calls in differences.items() if calls
        )
    if ordered and ours != theirs:
        return False, f"The order was {', '.join(ours)}, and {', '.join(theirs)} was expected."
    return True, f"The {len(ours)} tool calls are the expected ones."


def canonical(arguments: Any) -> str:
    """The same text for the same JSON value, whatever its key order, and for 1 as for 1.0."""
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            arguments = msgspec.json.decode(arguments)
    plain = _WHOLE_FLOATS_AS_INTS.decode(msgspec.json.encode(arguments, enc_hook=str))
    return msgspec.json.encode(plain, order="sorted").decode()


_WHOLE_FLOATS_AS_INTS = msgspec.json.Decoder(float_hook=lambda text: int(n) if (n := float(text)).is_integer() else n)
