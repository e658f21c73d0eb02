"""What every worker has: the loaded scorers, and the connection to the collector."""

import signal
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

import msgspec

from tracegrade.annotation import Result, encode
from tracegrade.filters import applies
from tracegrade.loading import LiveScorer
from tracegrade.scoring.case import Case
from tracegrade.scoring.outcome import Outcome
from tracegrade.scoring.runner import Runner
from tracegrade.scoring.sampling import Selection
from tracegrade.text import encodable
from tracegrade.traces import Trace
from tracegrade_collector.system.children import Parent
from tracegrade_collector.system.cpu_limit import within
from tracegrade_collector.workers.applicability import filters_of, has_pattern, is_due
from tracegrade_collector.workers.child.loading import load_sources, memory_in_use
from tracegrade_collector.workers.protocol import Job, Loaded, ScorerInfo, Setup, SharedStatus, TraceSummary, frame
from tracegrade_collector.workers.traits import traits_of

T = TypeVar("T")
_FILTER_SECONDS = 0.2  # of CPU, for a filter with the user's regular expression in it
SLOW_FILTER = f"its filter took over {_FILTER_SECONDS} s on this trace. Simplify the RLIKE pattern."


class TimedRunner(Runner):
    """Turns a result that came after the time limit into an error."""

    seconds = 0.0  # of the last sync call, without the time that it queued

    def score(self, case: Case) -> Outcome:
        start = perf_counter()
        outcome = super().score(case)
        seconds = self.seconds = perf_counter() - start
        if self.timeout and seconds > self.timeout and not outcome.parts:  # each of those has been timed
            return _in_place_of(outcome, Outcome.timed_out(self.name, self.timeout))
        return outcome


class WorkerRuntime:
    """What both kinds of worker need to run a job."""

    def __init__(self, parent: Parent, status: SharedStatus) -> None:
        self._parent, self.status = parent, status
        self._scorers: dict[str, LiveScorer] = {}
        self.runners: dict[str, TimedRunner] = {}
        self.infos: dict[str, ScorerInfo] = {}  # also of the scorers that it has not loaded

    def receive(self, kind: type[T]) -> T:
        return msgspec.msgpack.decode(self._parent.read_message(), type=kind)

    def send(self, message: Any) -> None:
        with suppress(ConnectionError):  # the collector has ended, and the next read ends us
            self._parent.socket.sendall(frame(message))

    def load(self, setup: Setup) -> Loaded:
        self._scorers, loaded = load_sources(setup, self.status)
        self.runners = {name: TimedRunner(live.scorer, setup.timeout) for name, live in self._scorers.items()}
        self.infos = {info.name: info for info in setup.scorers or loaded.scorers}
        self._patterned = {name for name, info in self.infos.items() if has_pattern(filters_of(info))}
        self._labels, self._wants_traits = setup.labels, setup.wants_traits
        self._memory_limit = memory_in_use() + setup.memory_bytes
        return loaded

    @property
    def leaking(self) -> bool:
        return memory_in_use() > self._memory_limit

    def case_of(self, job: Job) -> tuple[Case, Trace]:
        """The case, and the trace that its results go on."""
        traces = [Trace(spans, logs) for spans, logs in job.traces]
        case = Case(session=traces) if job.session else Case(traces[0])
        return case, case.subject or traces[0]

    def summary_of(self, trace: Trace, wants_session: bool) -> TraceSummary:
        root_id = trace.root.view.span_id if trace.root else b""
        is_turn = wants_session and trace.is_genai and trace.is_complete
        session_id = trace.session_id if is_turn else None
        labels = tuple([encodable(_label(trace, label)) for label in self._labels])
        service, traits = encodable(trace.service or ""), traits_of(trace) if self._wants_traits else {}
        return TraceSummary(
            root_id, service, session_id and encodable(session_id), labels, msgspec.msgpack.encode(traits)
        )

    def applies(self, name: str, case: Case, trace: Trace) -> bool:
        """Whether the scorer is due on the case. Raises `Overrun` if its filter takes too long to tell."""
        if name in self._patterned:
            return within(_FILTER_SECONDS, partial(self._applies, name, case, trace), signal.SIGVTALRM)
        return self._applies(name, case, trace)

    def _applies(self, name: str, case: Case, trace: Trace) -> bool:
        info = self.infos[name]
        if case.session:
            return any(applies(info.filter_string, info.service, turn) for turn in case.session)
        return is_due(info, trace)

    def result(self, name: str, outcome: Outcome, trace: Trace, rate: Selection) -> Result:
        live = self._scorers[name]
        try:
            result = encode(outcome, trace, live.scorer, rate, live.version)
            if result.skip or result.error or len(result.values) != 1 or result.values[0][0] != name:
                frame(result)  # it holds text that the scorer chose, which may not encode
            return result
        except Exception as error:
            return encode(_in_place_of(outcome, Outcome.failed(name, error)), trace, live.scorer, rate, live.version)

    @staticmethod
    def not_loaded(name: str, trace: Trace) -> Result:
        return encode(Outcome.failed(name, "it could not be loaded in a new worker: has a module changed?"), trace)


def _in_place_of(outcome: Outcome, failure: Outcome) -> Outcome:
    failure.calls = outcome.calls  # they were paid for all the same
    return failure


def _label(trace: Trace, label: str) -> str:
    if label == "model":
        return next((span.model_name for span in reversed(trace.data.spans) if span.model_name), "")
    root = trace.root
    return str(root.resource.get(label, root.attributes.get(label, ""))) if root else ""
