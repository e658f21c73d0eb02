"""From Python 3.14, an unquoted annotation may name what is imported only for type checkers."""

import subprocess
import sys

import pytest

SCRIPT = """
from typing import TYPE_CHECKING

import tracegrade as tg

if TYPE_CHECKING:
    from shop import Question, Trace, Votes


@tg.trace
def tidy(text: Question) -> Question:
    return text.strip()


def app(question: Question) -> Question:
    return {"answer": tidy(question)}


@tg.scorer
def as_text(outputs: str, trace: Trace | None) -> Votes:
    return "Hi?" in tidy(outputs) and trace is not None


class Traced(tg.Scorer):
    name: str = "traced"

    def __call__(self, *, trace: Trace) -> Votes:
        return trace.search_spans(name="tidy")[0].inputs == {"text": " Hi? "}


def count(feedbacks: list[Votes]):
    return sum(feedback.value for feedback in feedbacks)


scorers = [as_text, Traced(), tg.make_scorer_ensemble(name="both", scorers=[as_text, Traced()], ensemble_fn=count)]
stored = [tg.get_scorer(name=each.register().name) for each in scorers]
for group in scorers, stored:
    print(*tg.evaluate([{"inputs": {"question": " Hi? "}}], group, app, quiet=True).metrics.values())
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="earlier versions evaluate annotations at once")
def test_scorers_traced_functions_and_predict_fn_take_them(tmp_path):
    (tmp_path / "app.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, tmp_path / "app.py"], capture_output=True, text=True, timeout=90)
    assert list(map(float, done.stdout.split())) == [1, 1, 2] * 2, done.stderr
