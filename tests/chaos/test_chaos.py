import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tests.chaos import stream
from tests.chaos.ledger import Ledger, sampled, true_verdict
from tests.chaos.run import run
from tests.support.spans import pairs


@pytest.mark.timeout(400)
def test_promises_hold_under_every_fault_at_once(tmp_path):
    report = run(tmp_path, seconds=50, seed=1, rate=1500)
    assert report.problems == [], report.figures
    assert report.figures["kills"] >= 2
    assert report.figures["spans"] > 20_000
    assert report.figures["outcomes"].keys() >= {"safety score", "safety error"}


def graded(number, **labels):
    spans = [Span.FromString(stream.span(number, position)) for position in range(stream.SPANS)]
    right = {"whole": f"{stream.answer(number)}: 5 spans", "moody": "true", "safety": true_verdict(number)}
    for name, label in (right | labels).items():
        if label:
            values = {"gen_ai.evaluation.name": name, "gen_ai.evaluation.score.label": label}
            spans[0].events.add(attributes=pairs(values))
    return spans


JUDGED = next(number for number in range(1000) if sampled(number, "safety") and number % 10 != 7)


@pytest.mark.parametrize(
    ("exports", "verdicts", "problem"),
    [
        ([graded(JUDGED)[:-1]], 1, "an acknowledged span was lost"),
        ([graded(JUDGED), graded(JUDGED)[1:2]], 1, "a span was repeated though it was not in flight"),
        ([graded(JUDGED)], 2, "a paid verdict was repeated though it was not in flight"),
        ([graded(JUDGED)], 0, "safety has an outcome that it should not"),
        ([graded(JUDGED, whole="4 spans")], 1, "whole has an outcome that it should not"),
        ([graded(JUDGED, moody=None)], 1, "a sampled trace has no outcome from moody"),
    ],
)
def test_the_ledger_notices_a_broken_promise(exports, verdicts, problem):
    def problems_after(exports, verdicts):
        ledger = Ledger()
        ledger.new_traces(JUDGED + 1)
        for _ in range(verdicts):
            ledger.paid(JUDGED)
        for spans in exports:
            ledger.exported(spans)
        ledger.audit()
        return ledger.problems

    # The traces before it are missing in both.
    extra = problems_after(exports, verdicts) - problems_after([graded(JUDGED)], 1)
    assert list(extra) == [problem]
