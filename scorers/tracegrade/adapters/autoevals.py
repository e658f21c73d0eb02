"""The scorers of autoevals. They fill a missing value with nothing and score that, so each one's needs are checked."""

import re
from typing import Any

from tracegrade.adapters.metric import Metric, field, if_present, own_copy, snake_case
from tracegrade.assessments import Feedback
from tracegrade.errors import Skip
from tracegrade.introspection import signature_of
from tracegrade.scoring.case import Case
from tracegrade.scoring.foreign import is_foreign_scorer
from tracegrade.text import as_text
from tracegrade.traces.values import from_json

_COMPARE = ("Levenshtein", "EmbeddingSimilarity", "AnswerSimilarity")
_STRUCTURED = ("ExactMatch", "NumericDiff", "JSONDiff", "ListContains")
# Besides the output. Their signatures do not say, since every argument has a default.
_NEEDS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys((*_COMPARE, *_STRUCTURED), ("expected",)),
    **dict.fromkeys(("ValidJSON", "Moderation"), ()),
    **dict.fromkeys(("ContextRelevancy", "Faithfulness", "AnswerRelevancy"), ("input", "context")),
    **dict.fromkeys(("ContextRecall", "ContextPrecision"), ("input", "expected", "context")),
    "ContextEntityRecall": ("expected", "context"),
    "AnswerCorrectness": ("input", "expected"),
}
_PARSED: dict[str | None, tuple[type, ...]] = {"NumericDiff": (int, float), "ListContains": (list, tuple)}
_SECTION = re.compile(r"\{\{\s*[#^]\s*(\w+).*?\{\{\s*/\s*\1\s*\}\}", re.DOTALL)
_VARIABLE = re.compile(r"\{\{[{&]?\s*(\w+)(\.?)")
_REPLY_KEYS = {"choices", "messages", "role", "output", "candidates"}


class AutoevalsMetric(Metric):
    """An autoevals scorer as one of ours."""

    kind: str | None  # the class of theirs that it is, if `_NEEDS` has it
    reads: dict[str, bool]  # each argument, and whether it is required
    opens: set[str]  # those whose keys its prompt names, as in {{input.question}}

    def score_case(self, case: Case) -> Feedback:
        values = {
            name: self._field(case, name) if required else if_present(self._field, case, name)
            for name, required in self.reads.items()
        }
        given = {name: value for name, value in values.items() if value is not None}
        if self.kind == "ExactMatch" and isinstance(given.get("expected"), str):
            given["output"] = case.need("answer")
        if self.kind in _PARSED:  # a sheet's cells and a model's replies are text
            given = {name: from_json(value) for name, value in given.items()}
            if not all(isinstance(value, _PARSED[self.kind]) for value in given.values()):
                raise TypeError(f"{self.kind} cannot compare {' with '.join(type(v).__name__ for v in given.values())}")
        score = own_copy(self.metric, lambda value: is_foreign_scorer(type(value))).eval(**given)
        if score.score is None and score.error is None:
            raise Skip("the metric gave no score, which is how autoevals skips", "nothing_to_judge")
        passed = score.score == 1 if self.kind == "Moderation" else None  # it has applied its threshold
        return self.feedback(score.score, (score.metadata or {}).get("rationale"), passed, score.error)

    def _field(self, case: Case, name: str) -> Any:
        if name in self.opens and name in ("input", "output"):
            return case.need(f"{name}s")
        if name == "output" and self.kind in (*_STRUCTURED, "ValidJSON") and not _is_reply(case.need("outputs")):
            return as_text(case.outputs) if self.kind == "ValidJSON" else case.outputs
        return field(case, name)


def adapt(metric: Any) -> AutoevalsMetric:
    kinds = (kind.__name__ for kind in type(metric).__mro__ if kind.__module__.startswith("autoevals."))
    kind, opens = next((name for name in kinds if name in _NEEDS), None), set()
    if kind:
        reads = dict.fromkeys(_NEEDS[kind], True)
    elif hasattr(metric, "render_args"):
        prompt = "".join(message["content"] for message in metric.messages)
        variables = _VARIABLE.findall(_SECTION.sub("", prompt))
        reads = dict.fromkeys([*_SECTION.findall(prompt), "input", "expected"], False)
        reads |= {name: True for name, _ in variables if name not in metric.render_args}
        opens = {name for name, dot in variables if dot}
    else:
        parameters = signature_of(metric._run_eval_sync).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        reads = dict.fromkeys(("input", "context"), False) if any(p.kind is p.VAR_KEYWORD for p in parameters) else {}
        reads |= {each.name: each.default is each.empty for each in named}
    fixed = metric._partial_args() if hasattr(metric, "_partial_args") else ()
    reads = {name: required for name, required in reads.items() if name not in fixed} | {"output": True}
    model = getattr(metric, "model", None)
    return AutoevalsMetric(
        name=snake_case(metric._name()),
        metric=metric,
        model=model if isinstance(model, str) else None,
        kind=kind,
        reads=reads,
        opens=opens,
    )


def _is_reply(outputs: Any) -> bool:
    """A model's reply stands for the text in it. Any other structure is the application's own answer."""
    last = outputs[-1] if isinstance(outputs, list) and outputs else outputs
    return isinstance(last, dict) and not _REPLY_KEYS.isdisjoint(last)
