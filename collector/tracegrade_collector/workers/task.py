"""What is submitted to the workers, and how their results come back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from tracegrade.annotation import Result
from tracegrade.otlp.groups import Packed
from tracegrade.scoring.sampling import Selection
from tracegrade.scoring.usage import ModelCall
from tracegrade.traces import Trace
from tracegrade_collector.workers.protocol import ScorerInfo, Survey, TraceSummary


@dataclass(slots=True, eq=False)
class Task:
    """One trace or session, with the scorers that have chosen it."""

    traces: list[Packed]
    size: int
    session: bool
    rates: dict[str, Selection]  # the scorers that still owe a result
    summary: TraceSummary | None = None  # None until a batch worker has read the trace
    candidates: Sequence[str] = ()  # the scorers that need a `survey`
    wants_features: bool = False  # in the survey
    survey: Survey | None = None
    isolated: frozenset[str] = frozenset()  # scorers that hung or crashed on it, and that no batch may run again
    workers_lost: int = 0  # while they read it

    def subject(self) -> Trace:
        """The trace that the results go on."""
        return Trace(*self.traces[-1])


T = TypeVar("T", bound=Task)
T_contra = TypeVar("T_contra", bound=Task, contravariant=True)


class Submitter(Protocol[T_contra]):
    """Whoever submits tasks. It takes their results, and decides which slow calls are made."""

    def on_results(
        self, task: T_contra, results: Sequence[Result], filtered: Sequence[str] = (), *, paid: bool = False
    ) -> None:
        """Take these scorers out of `task.rates`. The `filtered` do not apply. `paid` results are worth saving."""

    def on_spent(self, task: T_contra, scorer: str, calls: Sequence[ModelCall]) -> None:
        """An attempt made these calls and gave no result. The scorer is run again."""

    def admit(self, task: T_contra, scorer: str) -> float | None:
        """The draw of a slow call that may be queued, or None if the submitter has answered for the scorer."""

    def on_start(self, task: T_contra, scorer: str) -> None:
        """A slow call is about to leave its line. The submitter may still answer for the scorer."""

    def is_on_trial(self, scorer: str) -> bool:
        """Whether its calls must go one at a time, because what they cost is not known yet."""

    def is_budgeted(self, info: ScorerInfo) -> bool:
        """Whether each of the scorer's calls must be admitted."""

    def is_crowding(self, scorer: str) -> bool:
        """Whether the scorer's calls hold too much memory."""
