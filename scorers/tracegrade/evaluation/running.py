"""`evaluate()`.

Rows are graded on an event loop of our own. The caller's thread only stores them and draws the progress, so
Ctrl-C is heard at once whatever a scorer is doing, and finds every finished row in one list.
"""

import asyncio
import contextlib
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args, get_origin

from tracegrade.builtin import ConversationalSafety, Safety
from tracegrade.errors import ConfigError
from tracegrade.evaluation.analysis.gates import parse_criteria
from tracegrade.evaluation.analysis.metrics import AGGREGATE
from tracegrade.evaluation.data import data_rows
from tracegrade.evaluation.engine.admission import calls_at_once
from tracegrade.evaluation.engine.grading import RowGrader
from tracegrade.evaluation.engine.loops import THREAD, engine_loop, give_up_if_blocked
from tracegrade.evaluation.engine.scheduler import Scheduler
from tracegrade.evaluation.experiments import current_experiment
from tracegrade.evaluation.result import EvaluationResult
from tracegrade.evaluation.runs.records import Row, Run
from tracegrade.evaluation.runs.store import RunStore
from tracegrade.scoring import Scorer
from tracegrade.scoring.base import Aggregation
from tracegrade.scoring.foreign import adapted
from tracegrade.text import console

CONCURRENCY = 32
_ROWS_AT_ONCE = 128  # at least, without a predict_fn: enough to fill the batches of quick scorers
_SAVE_SECONDS = 0.25


def evaluate(
    data: Any,
    scorers: Sequence[Any],
    predict_fn: Callable[..., Any] | None = None,
    model_id: str | None = None,
    quality_criteria: str | None = None,
    *,
    name: str | None = None,
    concurrency: int = CONCURRENCY,
    max_error_rate: float = 0.05,
    only_missing: bool = False,
    quiet: bool = False,
) -> EvaluationResult:
    """Score each row of `data`, and store the run.

    Args:
        data: Dicts or a DataFrame with `inputs` and optionally `outputs`, `expectations`, `documents`,
            `tool_calls` and `tags`; traces; what `search_traces` gives; or the path of a data set or trace file.
        scorers: Scorer instances with distinct names: ours, or those of MLflow, Ragas, DeepEval or autoevals. With
            none, the run only records its rows.
        predict_fn: The application, sync or async. It is called as `predict_fn(**inputs)`, and traced. The rows
            of a session run in order, and it gets `session_id` or `history` if it has such a parameter.
        model_id: A note of what was evaluated.
        quality_criteria: Conditions that decide `passed`, such as "safety >= 0.9 AND `latency/p90` <= 2".
        name: A name that serves wherever the run's id does.
        concurrency: The most calls of `predict_fn` at once, and likewise of scorers.
        max_error_rate: The share of a scorer's rows that may go unseen, by an error or for lack of data, before a
            condition on it is undecided.
        only_missing: Skip a scorer on a trace whose spans carry its result already.
        quiet: Show no progress and no summary.

    On Ctrl-C it gives the rows that are finished, as a result that is `interrupted`.
    """
    scorers = _checked(scorers)
    if not isinstance(concurrency, int) or concurrency < 1:
        raise ConfigError(f"concurrency is {concurrency!r}. Give a whole number, 1 or more.")
    if not 0 <= max_error_rate <= 1:
        raise ConfigError(f"max_error_rate is {max_error_rate!r}. Give a share from 0 to 1.")
    aggregations = _aggregations(scorers, quality_criteria)
    given_rows = data_rows(data, predict_fn)
    for scorer in scorers:
        scorer.check_ready()
    started = time.time()
    run = Run(uuid.uuid4().hex, int(started * 1000), list(aggregations), len(given_rows), "unfinished")
    run.name, run.model_id = (None if text is None else str(text) for text in (name, model_id))
    run.experiment, run.criteria, run.max_error_rate = current_experiment(), quality_criteria, max_error_rate
    run.safety_scorers = tuple(scorer.name for scorer in scorers if _judges_safety(scorer))
    run.choices = {scorer.name: choices for scorer in scorers if (choices := _choices(scorer))}
    predictor = None
    if predict_fn is not None:
        from tracegrade.evaluation.engine.predict import Predictor  # it loads the OpenTelemetry SDK

        predictor = Predictor(predict_fn, run.run_id, concurrency)
        predictor.check([given.application_inputs for given in given_rows])
    grader = RowGrader(given_rows, scorers, predictor, only_missing)
    store = RunStore()
    # Few rows are open at once where each costs a prediction, since Ctrl-C loses those.
    window = 2 * concurrency if predictor else max(2 * concurrency, _ROWS_AT_ONCE)
    with store.held_open(), contextlib.closing(predictor.threads) if predictor else contextlib.nullcontext():
        store.save(run)
        stored = _Execution(run, store).follow(grader, calls_at_once(scorers, concurrency), window, quiet)
        run.status, run.seconds = "finished" if stored == run.size else "interrupted", time.time() - started
        result = EvaluationResult(run, store)
        run.metrics = result.tally.metrics(aggregations)
        run.greater_is_better = _directions(result, scorers)
        store.save(run)
    if not quiet:
        from tracegrade.evaluation.report import display

        display.show_run(result, console())
    if not only_missing:
        _warn_of_idle_scorers(result, scorers)
    return result


class _Execution:
    """One run, from its first row until its last or until something stops it."""

    def __init__(self, run: Run, store: RunStore) -> None:
        self._run, self._store = run, store
        self._finished: list[Row] = []
        self._stored = 0
        self._over = threading.Event()
        self._cause: BaseException | None = None

    def follow(self, grader: RowGrader, concurrency: int, window: int, quiet: bool) -> int:
        """How many rows were stored."""
        bar: Any = contextlib.nullcontext(lambda done: None)
        if not quiet:
            from tracegrade.evaluation.report.display import progress_bar

            bar = progress_bar(self._run.size)
        with bar as show:
            work = asyncio.run_coroutine_threadsafe(self._grade_all(grader, concurrency, window), engine_loop())
            try:
                while not self._over.wait(_SAVE_SECONDS):
                    show(self._save())
            except KeyboardInterrupt as interrupt:
                self._cause = interrupt
            finally:
                work.cancel()
                show(self._save())
        if self._cause is not None:
            asyncio.run_coroutine_threadsafe(give_up_if_blocked(), engine_loop()).result()
        if self._cause is not None and not isinstance(self._cause, KeyboardInterrupt):
            raise self._cause
        return self._stored

    def _save(self) -> int:
        """Safe to interrupt: rows leave the list only once they are stored, and storing them twice is harmless."""
        if count := len(self._finished):
            self._store.save(self._run, self._finished[:count])
            self._stored, self._finished[:count] = self._stored + count, []
        return self._stored

    async def _grade_all(self, grader: RowGrader, concurrency: int, window: int) -> None:
        loop = asyncio.get_running_loop()

        def stop(cause: BaseException) -> None:
            self._cause = self._cause or cause
            loop.call_later(_SAVE_SECONDS, self._over.set)  # rows that are about to finish still do

        async def work() -> None:
            try:
                for position in grader.positions():
                    if self._cause is not None:
                        return
                    self._finished.append(await grader.grade(position, scheduler))
            except (Exception, KeyboardInterrupt) as error:
                stop(error)

        scheduler = Scheduler(concurrency, stop)
        try:
            await asyncio.gather(*(work() for _ in range(min(window, self._run.size))))
        finally:
            scheduler.close()
            self._over.set()


def _checked(scorers: Sequence[Any]) -> list[Scorer]:
    if not isinstance(scorers, list | tuple):
        raise ConfigError("`scorers` is a list of scorers, such as [Safety(), my_scorer].")
    scorers = list(map(adapted, scorers))
    names = set()
    scorer: object
    for scorer in scorers:
        if isinstance(scorer, type):
            raise ConfigError(f"{scorer.__name__} is a class. Pass an instance of it: {scorer.__name__}().")
        if not isinstance(scorer, Scorer):
            fix = "Put @scorer on the function." if callable(scorer) else "Pass one such as Safety()."
            raise ConfigError(f"{getattr(scorer, '__name__', scorer)!r} is not a scorer. {fix}")
        if scorer.name in names:
            raise ConfigError(f"Two scorers are named {scorer.name!r}. Give one of them another `name`.")
        names.add(scorer.name)
    if threading.current_thread().name == THREAD:
        raise ConfigError("evaluate() cannot run inside an async scorer or predict_fn. Use asyncio.to_thread.")
    return list(scorers)


def _choices(scorer: Scorer) -> list[Any]:
    kind = getattr(scorer, "feedback_value_type", None)
    return [True, False] if kind is bool else list(get_args(kind)) if get_origin(kind) is Literal else []


def _directions(result: EvaluationResult, scorers: list[Scorer]) -> dict[str, bool]:
    """Where every row passes, the rows cannot show which way is better."""
    numeric = {series.scorer for series in result.tally.series.values() if series.numbers}
    found = {}
    for scorer in scorers:
        with contextlib.suppress(Exception):  # a pass mark that was not written for these numbers
            if scorer.name in numeric and (upward := scorer._greater_is_better()) is not None:
                found[scorer.name] = upward
    return found


def _judges_safety(scorer: Scorer) -> bool:
    return isinstance(scorer, Safety | ConversationalSafety) or any(map(_judges_safety, scorer._members()))


def _aggregations(scorers: list[Scorer], quality_criteria: str | None) -> dict[str, list[Aggregation]]:
    wanted: dict[str, list[Aggregation]] = {
        each.name: ["mean"] if each.aggregations is None else list(each.aggregations) for each in scorers
    }
    for criterion in parse_criteria(quality_criteria, wanted):
        if criterion.aggregation in AGGREGATE:
            wanted[criterion.scorer].append(criterion.aggregation)
    return wanted


def _warn_of_idle_scorers(result: EvaluationResult, scorers: list[Scorer]) -> None:
    for scorer in scorers:
        calls = result.tally.calls[scorer.name]
        if calls.scored or calls.errors or result.interrupted:
            continue
        if skips := calls.skips or calls.filtered:
            warnings.warn(f"{scorer.name!r} skipped every row: {skips.most_common(1)[0][0]!r}", stacklevel=3)
        elif scorer.is_session_level_scorer:
            warnings.warn(f"{scorer.name!r} scored no session. Give each row a `session_id`.", stacklevel=3)
