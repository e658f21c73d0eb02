"""What every worker has: the loaded scorers, and the line to the collector."""

import os
import resource
import socket
import sys
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar

import msgspec

from tracegrade.annotation import Result, encode
from tracegrade.registry.sources import LiveScorer, Source, load
from tracegrade.scoring.case import Case
from tracegrade.scoring.outcome import Outcome
from tracegrade.scoring.runner import Runner
from tracegrade.traces import Trace
from tracegrade_collector.workers.protocol import HEADER, Facts, Job, ScorerInfo, Setup, frame
from tracegrade_collector.workers.triage import is_due, is_our_own

T = TypeVar("T")


class TimedRunner(Runner):
    seconds = 0.0  # of the last sync call, without the time that it queued

    def score(self, case: Case) -> Outcome:
        start = perf_counter()
        outcome = super().score(case)
        self.seconds = perf_counter() - start
        return Outcome.timed_out(self.name, self.timeout) if self.timeout and self.seconds > self.timeout else outcome


class Bench:
    def __init__(self, connection: socket.socket, board: "memoryview[int]") -> None:
        self.board = board
        self._connection, self._incoming = connection, connection.makefile("rb")
        self.scorers: dict[str, LiveScorer] = {}
        self.runners: dict[str, TimedRunner] = {}

    def receive(self, kind: type[T]) -> T:
        header = self._incoming.read(HEADER.size)
        if len(header) < HEADER.size:
            raise EOFError
        [size] = HEADER.unpack(header)
        if len(body := self._incoming.read(size)) < size:
            raise EOFError
        message: T = _decoder(kind).decode(body)  # type: ignore[arg-type]
        return message

    def send(self, message: Any) -> None:
        self._connection.sendall(frame(message))

    def load(self, setup: Setup) -> list[tuple[Source, str]]:
        errors: list[tuple[Source, str]] = []
        for live in load(setup.sources, lambda source, error: errors.append((source, str(error)))):
            self.scorers[live.scorer.name] = live
            self.runners[live.scorer.name] = TimedRunner(live.scorer, setup.timeout)
        self._labels = setup.labels
        self._memory_limit = _memory() + setup.memory_bytes
        return errors

    def describe(self) -> list[ScorerInfo]:
        return [
            ScorerInfo(
                name,
                live.version,
                live.rate,
                live.filter_string,
                live.service,
                live.scorer.is_session_level_scorer,
                self.runners[name].timeout,
                self.runners[name].is_async,
                live.scorer.calls_model,
                _model_of(live),
                sorted(live.scorer.declared_models()),
                live.scorer.calls_model and not live.scorer.runs_user_code(),
            )
            for name, live in self.scorers.items()
        ]

    @property
    def leaking(self) -> bool:
        return _memory() > self._memory_limit

    def case_of(self, job: Job) -> tuple[Case, Trace]:
        """The case, and the trace that its results go on."""
        traces = [Trace.from_groups(spans, logs) for spans, logs in job.traces]
        case = Case(session=traces) if job.session else Case(traces[0])
        return case, case.subject or traces[0]

    def triage(self, job: Job, case: Case, trace: Trace, wants_session: bool) -> tuple[list[str], Facts]:
        """Which of the job's scorers apply, and what the collector needs to know about the trace."""
        root = trace.root
        root_id = bytes.fromhex(root.span_id) if root else b""
        if is_our_own(trace):
            return [], Facts(root_id)
        names = [
            name
            for name in job.rates
            if (live := self.scorers.get(name)) is None
            or (any(map(live.applies, case.session)) if case.session else is_due(name, live, trace))
        ]
        session_id = trace.session_id if wants_session and trace.is_genai and trace.is_complete else None
        labels = [_clean(_label(trace, label)) for label in self._labels]
        return names, Facts(root_id, _clean(trace.service or ""), session_id and _clean(session_id), labels)

    def result(self, name: str, outcome: Outcome, trace: Trace, rate: float) -> Result:
        live = self.scorers[name]
        try:
            result = encode(outcome, trace, live.scorer, rate, live.version)
            if result.skip or result.error or len(result.values) != 1 or result.values[0][0] != name:
                frame(result)  # it holds text that the scorer chose, which may not encode
            return result
        except Exception as error:
            return encode(Outcome.failed(name, error), trace, live.scorer, rate, live.version)

    @staticmethod
    def not_loaded(name: str, trace: Trace) -> Result:
        return encode(Outcome.failed(name, "it could not be loaded in a new worker: has a module changed?"), trace)


@cache
def _decoder(kind: type) -> "msgspec.msgpack.Decoder[Any]":
    return msgspec.msgpack.Decoder(kind)


def _model_of(live: LiveScorer) -> str | None:
    if not live.scorer.calls_model:
        return None
    return getattr(live.scorer, "model", None) or os.environ.get("TRACEGRADE_JUDGE_MODEL")


def _label(trace: Trace, label: str) -> str:
    if label == "model":
        return next((span.model_name for span in reversed(trace.data.spans) if span.model_name), "")
    root = trace.root
    return str(root.resource.get(label, root.attributes.get(label, ""))) if root else ""


def _clean(text: str) -> str:
    return text if text.isascii() else text.encode(errors="replace").decode()


def _memory() -> int:
    if sys.platform == "linux":  # where `getrusage` starts from the collector's own peak
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * resource.getpagesize()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
