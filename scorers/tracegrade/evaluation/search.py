"""`search_traces` and `get_trace`, over stored runs and Jaeger."""

import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import islice
from typing import Any, Literal

from tracegrade.errors import ConfigError
from tracegrade.evaluation import jaeger
from tracegrade.evaluation.experiments import current_experiment
from tracegrade.evaluation.result import RunReference, list_runs, load_run
from tracegrade.evaluation.runs.records import Row
from tracegrade.evaluation.runs.restore import labelled, restored
from tracegrade.evaluation.runs.store import RunStore
from tracegrade.evaluation.runs.table import trace_table
from tracegrade.filters import compile_filter
from tracegrade.text import bare_trace_id
from tracegrade.traces import Trace

Time = str | datetime | timedelta
_Found = tuple[Row | None, Trace]

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_ORDERS: dict[str, Callable[[Trace], Any]] = {
    "timestamp": lambda trace: trace.root.start_time_ns if trace.root else trace.info.request_time * 1_000_000,
    "execution_time": lambda trace: trace.info.execution_duration,
    "status": lambda trace: str(trace.info.state),
    "name": lambda trace: trace.root.name if trace.root else "",
    "request_id": lambda trace: trace.trace_id,
}


def search_traces(
    *,
    run_id: RunReference | None = None,
    filter_string: str | None = None,
    max_results: int | None = None,
    order_by: Sequence[str] | None = None,
    return_type: Literal["pandas", "list"] | None = None,
    experiment_ids: Sequence[str] | None = None,
    service: str | None = None,
    since: Time | None = None,
    until: Time | None = None,
    tags: Mapping[str, Any] | None = None,
    jaeger_url: str | None = None,
) -> Any:
    """Traces with their assessments, as a table or with `return_type="list"` as Traces. Either is valid `data`.

    With a `run_id`, that run's, in the order of its data. With a `service`, Jaeger's, from `since` (by default a day
    ago) and with these `tags`. With neither, those of every stored run of the current experiment.
    """
    if return_type not in (None, "pandas", "list"):
        raise ConfigError(f"return_type is {return_type!r}. Use 'pandas' or 'list'.")
    if max_results is not None and max_results < 1:
        raise ConfigError(f"max_results is {max_results}. Give 1 or more, or leave it out to get every trace.")
    matcher = compile_filter(filter_string) if filter_string else None
    orders = [_order(text) for text in ([order_by] if isinstance(order_by, str) else order_by or ())]
    found: Iterable[_Found]
    if service is None:
        if since or until or tags or jaeger_url:
            raise ConfigError("since, until, tags and jaeger_url search Jaeger, which needs `service=` too.")
        found = _stored(run_id, experiment_ids, marked="run_id" in (filter_string or "").lower())
    elif run_id is not None:
        raise ConfigError("Give a `run_id` for a stored run or a `service` for Jaeger, not both.")
    else:
        found = _in_jaeger(jaeger_url, service, since or "1d", until, tags or {})
    if matcher:
        found = (each for each in found if matcher.matches(each[1]))
    for key, descending in reversed(orders):
        found = sorted(found, key=key, reverse=descending)
    found = islice(found, max_results)
    return [trace for _, trace in found] if return_type == "list" else trace_table(found)


def get_trace(trace_id: str) -> Trace | None:
    """The stored trace with the results of every run on it; else Jaeger's, if TRACEGRADE_JAEGER_URL is set."""
    trace_id = bare_trace_id(str(trace_id)).zfill(32)
    if not re.fullmatch("[0-9a-f]{32}", trace_id):
        return None
    store = RunStore()
    labels = store.labels(trace_id).get(trace_id, ())
    if rows := store.rows_of_trace(trace_id):
        return restored(rows, labels)
    server = jaeger.configured(None)
    trace = server.trace(trace_id) if server else None
    return None if trace is None else labelled(trace, labels)


def _stored(run_id: RunReference | None, experiments: Sequence[str] | None, marked: bool) -> Iterator[_Found]:
    if run_id is not None:
        yield from load_run(run_id).traces(marked=marked)
        return
    wanted: Sequence[str | None] = experiments or (current_experiment(),)
    wanted = [wanted] if isinstance(wanted, str) else wanted
    seen: set[str] = set()
    for result in list_runs():
        if None in wanted or result.run.experiment in wanted:
            for row, trace in result.traces(marked=marked):
                if marked or row.trace_id not in seen:
                    seen.add(row.trace_id)
                    yield row, trace


def _in_jaeger(
    url: str | None, service: str, since: Time, until: Time | None, tags: Mapping[str, Any]
) -> Iterator[_Found]:
    if (server := jaeger.configured(url)) is None:
        raise ConfigError(
            f"Searching a service needs the address of Jaeger's UI, such as http://localhost:16686. Set "
            f"{jaeger.URL_VARIABLE}, or pass jaeger_url= (--jaeger on the command line)."
        )
    start, end = period_of(since, until)
    labels = RunStore().labels()
    for trace in server.search(service, start, None if until is None else end, tags):
        yield None, labelled(trace, labels.get(trace.trace_id, ()))


def period_of(since: Time, until: Time | None) -> tuple[float, float]:
    """Two ages or dates as epoch seconds. With no `until`, the end is infinite."""
    start, end = _epoch(since), math.inf if until is None else _epoch(until)
    if end <= start:
        raise ConfigError(f"The period from {since} to {until} is empty. Give an earlier --since (`since` in Python).")
    return start, end


def _epoch(moment: Time) -> float:
    if isinstance(moment, timedelta):
        return time.time() - moment.total_seconds()
    if age := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", str(moment).strip().lower()):
        return time.time() - float(age[1]) * _SECONDS[age[2]]
    try:
        return datetime.fromisoformat(str(moment).strip()).timestamp()
    except (ValueError, OverflowError):
        raise ConfigError(
            f"Cannot read the time {moment!r}. Give an age such as 90m, 12h or 7d, or a date such as 2026-03-31 or "
            "2026-03-31T14:00Z."
        ) from None


def _order(text: str) -> tuple[Callable[[_Found], Any], bool]:
    found = re.fullmatch(r"(?:trace\.|attributes\.)?(\S+?)(?:_ms)?(?:\s+(ASC|DESC))?", text.strip(), re.IGNORECASE)
    name = found[1] if found else ""
    prefix, _, tag = name.partition(".")
    is_tag = prefix in ("tag", "tags")
    key = (lambda trace: trace.info.tags.get(tag.strip('`"'), "")) if is_tag else _ORDERS.get(name.lower())
    if found is None or key is None:
        raise ConfigError(f"Cannot order by {text!r}. Use {', '.join(_ORDERS)} or tags.<key>, and then ASC or DESC.")
    return lambda each: key(each[1]), (found[2] or "").upper() == "DESC"
