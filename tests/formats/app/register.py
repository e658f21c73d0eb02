"""A user's script, which registers a scorer of every kind. The registry stores what it defines by value."""

import functools
import re
from typing import Literal

import shop_checks

import tracegrade as tg
from tracegrade import AssessmentSource, Document, Feedback, Skip, SpanType, Trace, is_safe, meets_guidelines, scorer

DIGITS = re.compile(r"\d+")
PUBLIC = {name: getattr(tg, name) for name in tg.__all__}


@functools.lru_cache(maxsize=8)
def numbers_in(text):
    return DIGITS.findall(text)


@scorer(description="Counts numbers.", aggregations=["max", lambda values: sum(values)], timeout=20)
def script_function(outputs: str):
    return len(numbers_in(outputs))


@scorer(pass_if=lambda words: words > 100)
def script_pass_if(outputs: str):
    return len(outputs.split())


@scorer
def script_documents(trace: Trace) -> Feedback:
    if not isinstance(trace, Trace) or not trace.search_spans(span_type=SpanType.RETRIEVER):
        raise Skip("no retriever")
    own = Document(page_content="Returns take 30 days.")
    found = [document.page_content for document in trace.documents]
    return Feedback(value=found == [own.page_content], source=AssessmentSource("CODE", "script"))


@scorer
def script_judge(outputs: str):
    return is_safe(content=outputs, name="script_judge")


@scorer
async def script_async_judge(outputs: str):
    return await meets_guidelines.acall(name="script_async_judge", guidelines="Is polite.", context={"text": outputs})


@scorer
def script_session(session):
    return len(session)


@scorer
def script_public_names():
    return ",".join(name for name, value in PUBLIC.items() if type(value) is not type(getattr(tg, name))) or "all"


class Longer(tg.Scorer):
    name: str = "script_class"
    than: int

    def __call__(self, *, outputs: str):
        return len(outputs) > self.than


class StrictSafety(tg.Safety):
    name: str = "script_subclass"


def labelled(number):
    trace = tg.evaluate([{"inputs": {"question": "Where is it?"}, "outputs": f"Order {number} is late."}], [length])
    [trace] = tg.search_traces(run_id=trace.run_id, return_type="list")
    trace.info.assessments.append(Feedback("aligned", "no", source=AssessmentSource("HUMAN"), rationale="No apology."))
    return trace


def ensemble(name, function, *members, **options):
    return tg.make_scorer_ensemble(name=name, scorers=members, ensemble_fn=function, **options)


def judge(name, kind=None, instructions="Does {{ outputs }} answer {{ inputs }}?", **options):
    return tg.make_judge(name, instructions, feedback_value_type=kind, **options)


length = tg.ResponseLength(min_length=1, max_length=9, unit="words")
digits = tg.RegexMatch(pattern=r"\d+ DAYS", case_insensitive=True)
grade = Literal[5, 4, 3, 2, 1]
tone = judge("aligned", Literal["yes", "no"], "Is the tone of {{ outputs }} right?")
SCORERS = [
    *tg.get_all_scorers(),
    length,
    digits,
    tg.Guidelines(guidelines=["Is polite.", "Is short."]),
    tg.ConversationalGuidelines(guidelines="Is polite."),
    tg.PIIDetection(name="emails", pii_types=["email"]),
    tg.ToolCallCorrectness(name="exact_calls", should_exact_match=True, should_consider_ordering=True),
    tg.KnowledgeRetention(name="own_retention", last_turn_scorer=tg.ConversationalSafety()),
    tg.Safety(
        name="tuned", model="anthropic:/other", inference_params={"temperature": 0.5}, extra_headers={"Team": "shop"}
    ),
    judge("judge_text"),
    judge("judge_bool", bool, generate_rationale_first=False),
    judge("judge_optional", float | None),
    judge("judge_list", list[str]),
    judge("judge_grade", grade, pass_if=shop_checks.is_high),
    judge("judge_trace", bool, "Does {{ trace }} meet {{ expectations }}?"),
    judge("judge_session", bool, "Is {{ conversation }} quick?", include_timing_in_conversation=True),
    tone.align([labelled(number) for number in range(6)]),
    *(ensemble(name, name, length, digits) for name in ("majority_vote", "agg_all", "agg_any")),
    *(ensemble(name, name, shop_checks.counts_words) for name in ("mean", "minimum", "maximum")),
    ensemble("panel", "agg_all", tg.Safety(), ensemble("inner", "agg_any", tg.Fluency(), length)),
    ensemble("module_ensemble", shop_checks.first, shop_checks.counts_words, length, pass_if=shop_checks.is_high),
    shop_checks.module_function,
    shop_checks.counts_words,
    shop_checks.Mentions(word="Returns"),
    script_function,
    script_pass_if,
    script_documents,
    script_judge,
    script_async_judge,
    script_session,
    script_public_names,
    Longer(than=5),
    StrictSafety(),
    judge("script_grade", grade, pass_if=lambda grade: grade < 3),
    ensemble("script_ensemble", lambda feedbacks: len(feedbacks), script_function, tg.Safety()),
]
tg.ResponseLength(max_length=1).register()  # an older version
for each in SCORERS:
    each.register().start(sampling_config=tg.ScorerSamplingConfig(1.0))
