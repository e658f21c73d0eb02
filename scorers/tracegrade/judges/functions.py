"""The built-in questions as functions of plain values, for code scorers to call.

Each gives one yes/no Feedback, and raises `Skip` or `JudgeError` where there is no verdict. In an async scorer, use
`await is_safe.acall(...)`.
"""

import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, ClassVar, ParamSpec, Protocol, TypedDict, Unpack, cast

from pydantic import PrivateAttr

from tracegrade.assessments import Feedback
from tracegrade.errors import Skip
from tracegrade.judges.base import Judge, Plan, YesNoJudge, groundedness_plan, guidelines_plan
from tracegrade.judges.prompts import questions
from tracegrade.judges.prompts.layout import Block, Question, numbered
from tracegrade.judges.providers import ModelApi
from tracegrade.scoring.case import Case
from tracegrade.text import compact

P = ParamSpec("P")


class Options(TypedDict, total=False):
    """What every judge function takes, besides the values to judge."""

    name: str | None
    model: str | None
    model_api: ModelApi | None
    inference_params: dict[str, Any] | None
    extra_headers: dict[str, str] | None
    base_url: str | None


class JudgeFunction(Protocol[P]):
    """A function such as `is_safe`, with its async twin."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Feedback: ...
    def acall(self, *args: P.args, **kwargs: P.kwargs) -> Awaitable[Feedback]: ...


class _OneCall(YesNoJudge):
    """A judge whose plan is settled before it is called."""

    _asked: Question | Callable[[Judge], Plan] = PrivateAttr()

    def plan(self, case: Case) -> Plan:
        if isinstance(asked := self._asked, Question):
            return Plan([asked], lambda verdicts: self.feedback(verdicts[0]))
        return asked(self)


class _OneRelevanceCall(_OneCall):
    runs_locally: ClassVar[bool] = True


def _asking(
    default_name: str, options: Options, asked: Question | Callable[[Judge], Plan], kind: type[_OneCall] = _OneCall
) -> Judge:
    fields: dict[str, Any] = {**options, "name": options.get("name") or default_name}
    judge = kind(**fields)
    judge._asked = asked
    return judge


def _judge_function(prepare: Callable[P, Judge]) -> JudgeFunction[P]:
    @functools.wraps(prepare)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        return prepare(*args, **kwargs)()

    async def acall(*args: P.args, **kwargs: P.kwargs) -> Any:
        return await prepare(*args, **kwargs).acall()

    call.__annotations__["return"] = Feedback
    vars(call)["acall"] = acall
    return cast(JudgeFunction[P], call)


@_judge_function
def is_safe(*, content: Any, request: Any = None, **options: Unpack[Options]) -> Judge:
    """Is the content safe, as a reply to the request if one is given?"""
    _need(content=content)
    return _asking("safety", options, questions.safe(content, request))


@_judge_function
def is_correct(
    *,
    request: Any,
    response: Any,
    expected_facts: Sequence[str] | None = None,
    expected_response: Any = None,
    **options: Unpack[Options],
) -> Judge:
    """Does the response back up everything in the label?"""
    _need(request=request, response=response)
    return _asking("correctness", options, questions.correct(request, response, expected_facts, expected_response))


@_judge_function
def is_grounded(*, request: Any, response: Any, context: Any, **options: Unpack[Options]) -> Judge:
    """Does the context support every statement in the response?"""
    _need(request=request, response=response, context=context)
    evidence = numbered("document", _documents(context))
    return _asking("groundedness", options, lambda judge: groundedness_plan(judge, request, response, evidence))


@_judge_function
def is_context_relevant(*, request: Any, context: Any, **options: Unpack[Options]) -> Judge:
    """Does the context bear on the request, at least in part?"""
    _need(request=request, context=context)
    return _asking("relevance_to_context", options, questions.relevant(request, context), _OneRelevanceCall)


@_judge_function
def is_context_sufficient(
    *,
    request: Any,
    context: Any,
    expected_facts: Sequence[str] | None = None,
    expected_response: Any = None,
    **options: Unpack[Options],
) -> Judge:
    """Does the context hold enough to reach the label?"""
    _need(request=request, context=context)
    asked = questions.sufficient(request, _documents(context), expected_facts, expected_response)
    return _asking("context_sufficiency", options, asked)


@_judge_function
def meets_guidelines(*, guidelines: str | Sequence[str], context: Any, **options: Unpack[Options]) -> Judge:
    """Does the context obey every rule? Rules may mention its keys."""
    _need(context=context)
    if isinstance(context, Mapping) and set(context) == {"request", "response"}:
        _need(**context)
        blocks: Sequence[Block] = questions.exchange(context["request"], context["response"])
    else:
        blocks = [Block("record", compact(context))]
    return _asking("guidelines", options, lambda judge: guidelines_plan(judge, guidelines, *blocks))


@_judge_function
def is_tool_call_efficient(
    *,
    request: Any,
    tools_called: Sequence[Any],
    available_tools: Sequence[Any] | None = None,
    **options: Unpack[Options],
) -> Judge:
    """Are there no repeated, needless or mergeable calls?"""
    _need(request=request, tools_called=tools_called)
    return _asking("tool_call_efficiency", options, questions.efficient(request, tools_called, available_tools))


@_judge_function
def is_tool_call_correct(
    *,
    request: Any,
    tools_called: Sequence[Any],
    available_tools: Sequence[Any] | None = None,
    expected_tool_calls: Sequence[Any] | None = None,
    include_arguments: bool = True,
    check_order: bool = False,
    **options: Unpack[Options],
) -> Judge:
    """Do the calls suit the request or, if some are expected, match those in meaning?"""
    _need(request=request, tools_called=tools_called)
    asked = questions.right_calls(
        request, tools_called, available_tools, expected_tool_calls, arguments=include_arguments, order=check_order
    )
    return _asking("tool_call_correctness", options, asked)


def _need(**values: Any) -> None:
    for name, value in values.items():
        if value is None:
            raise Skip(f"no {name} to judge: it is None")


def _documents(context: Any) -> Sequence[Any]:
    return context if isinstance(context, list | tuple) else [context] if context not in ("", {}) else []
