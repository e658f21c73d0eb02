"""`Judge`: a scorer that asks a model. Subclasses say what to ask; calling, parsing and failing are written here."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self, Unpack, cast

import msgspec
from pydantic import Field, field_validator

from tracegrade.assessments import AssessmentSource, CategoricalRating, Feedback
from tracegrade.environment import current_settings
from tracegrade.errors import ConfigError, Skip
from tracegrade.judges import failures, local
from tracegrade.judges.client import background
from tracegrade.judges.client.apis import DecisionsApi
from tracegrade.judges.client.call import Target, ask
from tracegrade.judges.client.decisions import ask_alone, ask_in_company
from tracegrade.judges.client.sign_in import sign_in
from tracegrade.judges.failures import JudgeError
from tracegrade.judges.lessons import AlignmentReport, Lessons
from tracegrade.judges.prompts import decisions
from tracegrade.judges.prompts.layout import Block, Question, shown
from tracegrade.judges.prompts.questions import grounded, obeys
from tracegrade.judges.prompts.reply import Verdict, metadata
from tracegrade.judges.prompts.results import SKIP, result_type
from tracegrade.judges.providers import (
    LOCAL,
    ModelApi,
    checked_url,
    find_endpoint,
    named_model,
    parse_model,
    require_extra,
    required_model,
)
from tracegrade.judges.settings import max_chars, rate_limit
from tracegrade.scoring.base import BuiltInScorer
from tracegrade.scoring.case import Arguments, Case
from tracegrade.scoring.parts import parts_of
from tracegrade.scoring.runner import Runner
from tracegrade.scoring.threads import on_own_loop
from tracegrade.traces import Trace

if TYPE_CHECKING:
    from tracegrade.judges.alignment import AlignmentOptimizer

CALLS_AT_ONCE = 16  # for one case, such as the turns of a long session


class Plan(NamedTuple):
    """The calls that one case needs (often one, sometimes none), and how their verdicts become its result."""

    questions: Sequence[Question]
    conclude: Callable[[Sequence[Verdict]], Any]


class Judge(BuiltInScorer):
    """The base of built-in and custom judges.

    A direct call raises `Skip` on missing data and `JudgeError` on a broken provider, so that a scorer that wraps a
    judge cannot take either for a "no". The runner records them as a skip and an error.

    A judge that has members leaves the asking to them, and needs no model of its own.
    """

    model: str | None = None
    model_api: ModelApi | None = None
    inference_params: dict[str, Any] | None = None
    extra_headers: dict[str, str] | None = Field(default=None, repr=False)
    base_url: str | None = None
    lessons: Lessons | None = Field(default=None, repr=False)
    alignment: AlignmentReport | None = Field(default=None, repr=False)

    model_config = {"hide_input_in_errors": True}
    calls_model: ClassVar[bool] = True
    runs_locally: ClassVar[bool] = False
    can_align: ClassVar[bool] = True

    def plan(self, case: Case) -> Plan:
        """Raises `Skip` if the case lacks something that the judge reads."""
        return Plan([self.question(case)], lambda verdicts: self.feedback(verdicts[0]))

    def question(self, case: Case) -> Question:
        raise NotImplementedError

    def feedback(self, verdict: Verdict, **fields: Any) -> Feedback:
        source = self.assessment_source
        fields["metadata"] = metadata(source.source_id, [verdict]) | fields.get("metadata", {})
        return Feedback(self.name, verdict.value, source=source, rationale=verdict.rationale, **fields)

    @property
    def assessment_source(self) -> AssessmentSource:
        try:
            name = named_model(self.model)
        except ConfigError:
            name = None
        return AssessmentSource("LLM_JUDGE", str(name or "default"))

    def declared_models(self) -> set[str]:
        if self._members():
            return super().declared_models()
        name = named_model(self.model)
        return {str(name)} if name else set()

    def shares_calls(self) -> bool:
        if self._members():
            return super().shares_calls()
        if (self.model_api or current_settings().judge_api) == "chat":
            return False
        return not any(model.startswith(f"{LOCAL}:") for model in self.declared_models())

    # Calling

    def score_case(self, case: Case) -> Any:
        if self._members():
            return on_own_loop(self._judge(case))
        plan = self.plan(case)
        return plan.conclude(self.ask(plan.questions))

    async def ascore_case(self, case: Case) -> Any:
        try:
            return await self._judge(case)
        except (JudgeError, ConfigError) as error:
            cause = error if isinstance(error, JudgeError) else JudgeError(str(error), failures.CONFIG)
            return Feedback(self.name, error=cause.as_assessment_error(), source=self.assessment_source)

    async def acall(self, **arguments: Unpack[Arguments]) -> Any:
        """A direct call that does not block the event loop."""
        case = Case(**arguments)
        return await (Runner(self).results(case) if parts_of(self.on_spans, case) else self._judge(case))

    def ask(self, questions: Sequence[Question]) -> list[Verdict]:
        if not questions:
            return []
        if self._decides(questions):
            return background.run(ask_alone(self._target("decisions"), list(map(self._taught, questions))))
        return background.run(self._calls(questions))

    async def _judge(self, case: Case) -> Any:
        plan = self.plan(case)
        if not plan.questions:
            return plan.conclude([])
        if self._decides(plan.questions):
            questions = list(map(self._taught, plan.questions))
            return plan.conclude(await ask_in_company(self._target("decisions"), questions, subject_of(case)))
        return plan.conclude(await asyncio.wrap_future(background.submit(self._calls(plan.questions))))

    def _decides(self, questions: Sequence[Question]) -> bool:
        """Alignment also asks for rules, which only a chat model can write."""
        self._check_api()
        return self.shares_calls() and all(question.result.choices for question in questions)

    def _calls(self, questions: Sequence[Question]) -> Coroutine[Any, Any, list[Verdict]]:
        name = required_model(self.model, self.name)
        if name.provider == LOCAL:
            self._check_local()
            return _all(partial(local.ask, name, local.threshold_in(self.inference_params or {})), questions)
        return _all(partial(ask, self._target("chat")), list(map(self._taught, questions)))

    def _taught(self, question: Question) -> Question:
        return self.lessons.apply(question) if self.lessons else question

    def _target(self, api: ModelApi) -> Target:
        name = required_model(self.model, self.name)
        endpoint = find_endpoint(name, self.base_url, self.extra_headers)
        if name.provider == "anthropic":
            require_extra(name, "anthropic")
        params, headers = self.inference_params or {}, self.extra_headers or {}
        if api == "decisions":  # a judge that TRACEGRADE_JUDGE_API moves there may have parameters for chat
            params = {key: value for key, value in params.items() if key in DecisionsApi.parameters}
        return Target(name, endpoint, params, headers, self.name, Runner(self).timeout, time.monotonic(), api)

    def questions_about(self, case: Case) -> list[Question]:
        """What it would ask a hosted model about this case."""
        if questions := self.plan(case).questions:
            self._check_api()
        return list(map(self._taught, questions))

    def prompts(self, case: Case) -> list[str]:
        """What would be sent for this case. It needs no key, and calls nobody."""
        name = named_model(self.model)
        if name and name.provider == LOCAL:
            return [local.shown(question) for question in self.plan(case).questions]
        if self.shares_calls():
            return decisions.shown(self.questions_about(case), max_chars(name))
        return [text for one in self.questions_about(case) for text in shown([one], max_chars(name, one))]

    # Setting up

    def check_ready(self) -> None:
        if self._members():
            super().check_ready()
        elif (name := required_model(self.model, self.name)).provider == LOCAL:
            self._check_local()
            local.threshold_in(self.inference_params or {})
            local.check_ready(name)
        else:
            self._check_api()
            target = self._target("chat")
            rate_limit(target.name)
            if target.endpoint.signs_in:
                sign_in(target.endpoint).check_ready()

    def _check_api(self) -> None:
        if self._members() or not (self.model_api == "decisions" or self.shares_calls()):
            return
        name, kind = named_model(self.model), getattr(self, "feedback_value_type", bool)
        extra = set(self.inference_params or ()) - set(DecisionsApi.parameters) if self.model_api else None
        if name and name.provider != "openai":
            problem, fix = f"{name} has no decision endpoint that tracegrade knows", "an openai:/ model"
        elif not decisions.can_decide(result_type(kind).choices):
            problem = f"a decision model cannot give {kind.__name__ if isinstance(kind, type) else kind}"
            fix = f"a feedback_value_type of bool, or a Literal of 2 to {decisions.MOST_CHOICES} distinct values"
        elif extra:
            problem, fix = f"a decision endpoint takes no {', '.join(sorted(extra))}", "no such inference_params"
        else:
            return
        chosen = "has model_api='decisions'" if self.model_api else "runs under TRACEGRADE_JUDGE_API=decisions"
        raise ConfigError(f"The judge {self.name!r} {chosen}, but {problem}. Give it {fix}, or model_api='chat'.")

    def _check_local(self) -> None:
        if not self.runs_locally:
            raise ConfigError(
                f"The judge {self.name!r} cannot use a local: model, which serves RelevanceToQuery and "
                "RetrievalRelevance only. Against human labels, small models reached a balanced accuracy of only 0.53 "
                "for safety and 0.64 for groundedness, where chance is 0.5. Give it a chat model, such as "
                "model='ollama:/<model>' to keep the content on your machine."
            )

    def model_post_init(self, context: Any) -> None:
        if self.model is not None and parse_model(self.model).provider == LOCAL:
            self._check_local()
        if self.model_api:
            self._check_api()

    @field_validator("base_url")
    @classmethod
    def _is_address(cls, url: str | None) -> str | None:
        if url is not None:
            checked_url(url, "base_url")
        return url

    @field_validator("extra_headers")
    @classmethod
    def _are_headers(cls, headers: dict[str, str] | None) -> dict[str, str] | None:
        for name, value in (headers or {}).items():
            if not ((name + value).isascii() and (name + value).isprintable()):
                raise ValueError(f"the header {name!r} holds a line break or a character outside ASCII")
        return headers

    @field_validator("inference_params")
    @classmethod
    def _are_parameters(cls, params: dict[str, Any] | None) -> dict[str, Any] | None:
        if ours := {"model", "messages", "system", "stream"} & set(params or ()):
            raise ValueError(f"the judge sets {', '.join(sorted(ours))} itself")
        try:
            return params and dict(msgspec.json.decode(msgspec.json.encode(params)))
        except TypeError as error:
            raise ValueError(f"each value must be JSON: {error}") from None

    def align(self, traces: Iterable[Trace], optimizer: "AlignmentOptimizer | None" = None) -> Self:
        """A new judge, tuned on the human Feedback that has this judge's name. Its `alignment` says how it did."""
        from tracegrade.judges.alignment import align  # it imports this module

        return cast(Self, align(self, traces, optimizer))


def subject_of(case: Case) -> Hashable:
    """Equal for the cases that are about the same thing."""
    if (trace := case.subject) is None:
        values = case.question, case.answer
        return values if any(values) else object()
    return trace.trace_id, trace.root and trace.root.span_id, len(case.session or ())


async def _all(ask: Callable[[Question], Awaitable[Verdict]], questions: Sequence[Question]) -> list[Verdict]:
    if len(questions) == 1:
        return [await ask(questions[0])]
    slots = asyncio.Semaphore(CALLS_AT_ONCE)

    async def in_turn(question: Question) -> Verdict:
        async with slots:
            return await ask(question)

    tasks = [asyncio.ensure_future(in_turn(question)) for question in questions]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class YesNoJudge(Judge):
    """Gives yes or no. The model may also say that there is nothing to judge, which is a skip."""

    def feedback(self, verdict: Verdict, **fields: Any) -> Feedback:
        if verdict.value == SKIP:
            raise Skip("the model found nothing to judge, such as a refusal with no claims", "nothing_to_judge")
        feedback = super().feedback(verdict, **fields)
        feedback.value = CategoricalRating(verdict.value)
        return feedback

    @property
    def feedback_value_type(self) -> Any:
        return Literal["yes", "no"]


def guidelines_plan(judge: Judge, rules: str | Sequence[str], *blocks: Block, subject: str = "the record") -> Plan:
    listed = checked_rules(rules)
    return Plan(
        [obeys(listed, *blocks, subject=subject)],
        lambda verdicts: judge.feedback(verdicts[0], metadata={"guideline": "\n".join(listed)}),
    )


def checked_rules(rules: Any) -> list[str]:
    listed = [rules] if isinstance(rules, str) else rules
    if not isinstance(listed, list | tuple) or not listed or not all(isinstance(r, str) and r.strip() for r in listed):
        raise ConfigError("`guidelines` takes a rule or a list of rules, each as text that is not empty.")
    return list(listed)


def groundedness_plan(judge: Judge, request: Any, response: Any, evidence: Sequence[Block], **fields: Any) -> Plan:
    evidence = [block for block in evidence if block.text.strip()]

    def conclude(verdicts: Sequence[Verdict]) -> Feedback:
        if not evidence and verdicts[0].value == "yes":
            raise Skip("nothing was retrieved, and the model found no claim that needs support", "nothing_to_judge")
        return judge.feedback(verdicts[0], **fields)

    return Plan([grounded(request, response, evidence)], conclude)


def decided_in_code(judge: Judge, passed: bool, rationale: str) -> Plan:
    """A verdict that code reached, with no model call."""
    value, source = CategoricalRating("yes" if passed else "no"), AssessmentSource("CODE", judge.name)
    return Plan([], lambda _: Feedback(judge.name, value, source=source, rationale=rationale))
