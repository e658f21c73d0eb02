"""`make_judge`: a judge from instructions in plain words."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from tracegrade.errors import ConfigError, Skip
from tracegrade.judges.base import Judge
from tracegrade.judges.prompts import evidence
from tracegrade.judges.prompts.evidence import outline
from tracegrade.judges.prompts.layout import Block, Question
from tracegrade.judges.prompts.results import ResultType, result_type
from tracegrade.judges.providers import ModelApi
from tracegrade.scoring.base import Aggregation
from tracegrade.scoring.case import Case
from tracegrade.text import compact
from tracegrade.traces.reading.state import this_turn

# In the order of their blocks. The first three are laid out as the built-in judges have them, to share their prefix.
VARIABLES = (
    "answer",
    "question",
    "documents",
    "tool_calls",
    "outputs",
    "inputs",
    "trace",
    "conversation",
    "expectations",
)
_VARIABLE = re.compile(r"\{\{\s*([^{}]*?)\s*\}\}")
_SPOKEN = {
    "answer": "the response block above",
    "question": "the request block above",
    "documents": "the document blocks above",
    "tool_calls": "the tool call blocks above",
    "trace": "the span blocks above",
    "conversation": "the conversation above",
}


class CustomJudge(Judge):
    """What `make_judge` makes. The variables in its instructions say what it reads."""

    instructions: str
    feedback_value_type: Any = str
    include_timing_in_conversation: bool = False
    generate_rationale_first: bool = True

    @property
    def template_variables(self) -> set[str]:
        return set(_VARIABLE.findall(self.instructions))

    @property
    def is_session_level_scorer(self) -> bool:
        return "conversation" in self.template_variables

    def _needs_expectations(self) -> bool:
        return "expectations" in self.template_variables

    def question(self, case: Case) -> Question:
        """The values go first, as fenced data, and the instructions point to them."""
        used = self.template_variables
        blocks = [block for variable in VARIABLES if variable in used for block in self._blocks(variable, case)]
        task = _VARIABLE.sub(lambda found: _SPOKEN.get(found[1], f"the {found[1]} block above"), self.instructions)
        return Question(blocks, task.strip(), self._result_type())

    def _blocks(self, variable: str, case: Case) -> list[Block]:
        if variable in ("answer", "question"):
            return [Block("response" if variable == "answer" else "request", compact(case.need(variable)))]
        if variable == "documents":
            return evidence.documents(case.need("trace"))
        if variable == "tool_calls":
            return evidence.tool_calls(case.need("trace"))
        if variable == "trace":
            return outline(case.need("trace"))
        if variable == "conversation":
            return evidence.conversation(case.need("session"), timing=self.include_timing_in_conversation)
        if variable == "expectations":
            if not (labels := evidence.expectations(case)):
                raise Skip("no expectations, which the instructions mention", "no_expectations")
            return [Block(variable, compact(labels))]
        return [Block(variable, compact(this_turn(case.need(variable), replies_only=variable == "outputs")))]

    def _result_type(self) -> ResultType:
        return _result_type(repr(self.feedback_value_type), self.feedback_value_type, self.generate_rationale_first)

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        result_type(self.feedback_value_type)
        used, offered = self.template_variables, ", ".join(f"{{{{ {variable} }}}}" for variable in VARIABLES)
        if unknown := used - set(VARIABLES):
            raise ConfigError(f"The instructions of {self.name!r} use {{{{ {min(unknown)} }}}}. Use only {offered}.")
        if not used:
            raise ConfigError(f"The instructions of {self.name!r} name nothing to judge. Use one of {offered}.")
        if "conversation" in used and (others := used - {"conversation", "expectations"}):
            raise ConfigError(
                f"The instructions of {self.name!r} use {{{{ conversation }}}}, which combines only with "
                f"{{{{ expectations }}}}. Remove {{{{ {min(others)} }}}}."
            )


@lru_cache(maxsize=256)
def _result_type(spelling: str, annotation: Any, rationale_first: bool) -> ResultType:
    """`spelling` tells apart Literals that are equal but list their values in another order."""
    return result_type(annotation, rationale_first=rationale_first)


def make_judge(
    name: str,
    instructions: str,
    model: str | None = None,
    description: str | None = None,
    feedback_value_type: Any = None,
    inference_params: dict[str, Any] | None = None,
    base_url: str | None = None,
    extra_headers: dict[str, str] | None = None,
    include_timing_in_conversation: bool = False,
    generate_rationale_first: bool = True,
    *,
    aggregations: list[Aggregation] | None = None,
    pass_if: Callable[[Any], Any] | None = None,
    timeout: float | None = None,
    on_spans: str | None = None,
    model_api: ModelApi | None = None,
) -> CustomJudge:
    """A judge from instructions that name what it reads, such as `{{ question }}` and `{{ answer }}`."""
    return CustomJudge(
        name=name,
        instructions=instructions,
        model=model,
        model_api=model_api,
        description=description,
        feedback_value_type=str if feedback_value_type is None else feedback_value_type,
        inference_params=inference_params,
        base_url=base_url,
        extra_headers=extra_headers,
        include_timing_in_conversation=include_timing_in_conversation,
        generate_rationale_first=generate_rationale_first,
        aggregations=aggregations,
        pass_if=pass_if,
        timeout=timeout,
        on_spans=on_spans,
    )
