"""What a batch worker finds out about a trace, for the scorers that may choose it outside their random samples."""

import contextlib
import signal
from functools import partial

from tracegrade.filters.rules import Reading, compile_rule
from tracegrade.scoring.case import Case
from tracegrade.scoring.parts import parts_of
from tracegrade.traces import Trace
from tracegrade_collector.system.cpu_limit import Overrun, within
from tracegrade_collector.workers.applicability import has_pattern
from tracegrade_collector.workers.child.runtime import WorkerRuntime
from tracegrade_collector.workers.features import Features, features_of
from tracegrade_collector.workers.protocol import Job, Survey

_PATTERN_SECONDS = 0.2


def survey(runtime: WorkerRuntime, job: Job, case: Case, trace: Trace) -> Survey:
    found = Survey({}, [])
    for name in job.candidates:
        try:
            if runtime.applies(name, case, trace):
                found.readings[name] = _reading(runtime.infos[name].also_when, trace)
        except Overrun:
            found.too_slow.append(name)
    if job.wants_features:
        subjects = {runtime.infos[name].on_spans for name in found.readings if runtime.infos[name].suspect_rate}
        with contextlib.suppress(Exception):  # a user's dialect may raise, which the scorers that read it report
            found.features = {on_spans or "": _features(on_spans, case, trace) for on_spans in subjects}
    return found


def _features(on_spans: str | None, case: Case, trace: Trace) -> Features:
    parts = parts_of(on_spans, case)
    return features_of(trace, [part.trace for part in parts.cases.values() if part.trace] if parts else ())


def _reading(also_when: str | None, trace: Trace) -> Reading | None:
    if also_when is None:
        return None
    read = partial(compile_rule(also_when).read, trace)
    return within(_PATTERN_SECONDS, read, signal.SIGVTALRM) if has_pattern(also_when) else read()
