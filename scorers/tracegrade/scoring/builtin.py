"""The base of the scorers that ship with tracegrade."""

from typing import Any

from pydantic import ConfigDict

from tracegrade.scoring.base import Scorer
from tracegrade.scoring.case import Case
from tracegrade.traces import Trace


class BuiltInScorer(Scorer):
    """Takes any of the five arguments, and reads the rest from the trace. A misspelt option is an error."""

    model_config = ConfigDict(extra="forbid")

    def __call__(
        self,
        *,
        inputs: Any = None,
        outputs: Any = None,
        expectations: dict[str, Any] | None = None,
        trace: Trace | None = None,
        session: list[Trace] | None = None,
    ) -> Any:
        return self.score_case(Case(trace, inputs=inputs, outputs=outputs, expectations=expectations, session=session))

    def score_case(self, case: Case) -> Any:
        raise NotImplementedError

    @property
    def is_session_level_scorer(self) -> bool:
        return False

    def runs_user_code(self) -> bool:
        is_ours = type(self).__module__.startswith("tracegrade.") and self.pass_if is None
        return not is_ours or any(member.runs_user_code() for member in self._members())
