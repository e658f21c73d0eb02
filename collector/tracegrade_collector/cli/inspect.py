"""`tracegrade inspect`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click
from rich.console import Console
from rich.text import Text

from tracegrade.errors import ConfigError, Skip
from tracegrade.text import as_text, bare_trace_id, console
from tracegrade.traces import Trace, read_traces
from tracegrade.traces.tree import plain, render

if TYPE_CHECKING:
    from tracegrade.scoring import Scorer
    from tracegrade.scoring.case import Case


@click.command("inspect")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--trace", "trace_id", metavar="ID", help="Only the trace whose id starts like this.")
@click.option(
    "--scorer",
    "specs",
    multiple=True,
    metavar="NAME",
    help="Show a judge's exact prompt, a code scorer's arguments, or why either would be skipped. Nothing is called. "
    "As in TRACEGRADE_SCORERS: safety, or checks.py:word_count",
)
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True, help="Show at most this many traces.")
@click.option("--full", is_flag=True, help="Show every span, and cut no text.")
def command(file: Path, trace_id: str | None, specs: tuple[str, ...], limit: int, full: bool) -> None:
    """Show the traces in FILE, and what scorers would see of them.

    FILE is OTLP protobuf, OTLP JSON or JSON Lines, a download from Jaeger's UI, or a folder of those.
    """
    scorers = _load(specs)  # first, since a scorer file may register a dialect
    everything = traces = read_traces(file)
    if not traces:
        raise ConfigError(f"{file} has no spans.")
    if trace_id:
        traces = [trace for trace in traces if trace.trace_id.startswith(bare_trace_id(trace_id))]
        if not traces:
            raise ConfigError(f"No trace id in {file} starts with {trace_id!r}. Leave out --trace to list them.")
    out = console()
    for trace in traces[:limit]:
        heading = Text(f"trace {trace.trace_id}", "bold").append(plain(f"  {trace.service or ''}  "), "not bold")
        out.print(heading.append(trace.info.state, "green" if trace.info.state == "OK" else "red"))
        out.print(render(trace, full=full))
        for item in trace.info.assessments:
            error = item.feedback.error if item.feedback else None
            result = f"error {error.error_code}" if error else as_text(item.value)
            out.print(Text(plain(f"{'scored' if item.feedback else 'expected'} {item.name}: {result}")))
        for scorer in scorers:
            _preview(out, scorer, trace, everything, full)
        out.print()
    if len(traces) > limit:
        out.print(Text(f"Traces not shown: {len(traces) - limit:,}. Raise --limit, or choose one with --trace.", "dim"))


def _load(specs: tuple[str, ...]) -> "list[Scorer]":
    if not specs:
        return []
    from tracegrade.loading import load
    from tracegrade.registry.spec import read_sources

    return [live.scorer for live in load(read_sources(",".join(specs), None), check=False)]


def _preview(out: Console, scorer: "Scorer", trace: Trace, everything: list[Trace], full: bool) -> None:
    from tracegrade.scoring.case import Case
    from tracegrade.scoring.parts import parts_of

    if scorer.is_session_level_scorer:
        turns = [one for one in everything if (one.service, one.session_id) == (trace.service, trace.session_id)]
        if trace.session_id is None:
            _say(out, f"{scorer.name} would be skipped: the trace has no session id", "yellow")
        elif trace is not turns[-1]:
            _say(out, f"{scorer.name} scores the session on its last turn, {turns[-1].trace_id}", "dim")
        else:
            _show_call(out, scorer, Case(session=turns))
    elif (parts := parts_of(scorer.on_spans, Case(trace))) is None:
        _show_call(out, scorer, Case(trace))
    elif not parts.cases:
        _say(out, f"{scorer.name} would not run: {parts.no_match().reason}", "yellow")
    else:
        count = len(parts.cases)
        if parts.left_out:
            limit = "which is the limit of TRACEGRADE_MAX_SCORED_SPANS"
            _say(
                out, f"{scorer.name} would score {count} of {count + parts.left_out} spans at random, {limit}", "yellow"
            )
        for number, case in enumerate(parts.cases.values(), 1):
            span = case.need("span")
            _say(out, f"\n{scorer.name}, span {number} of {count}: {span.name[:200]} ({span.span_id})")
            out.print(render(case.need("trace"), full=full))
            _show_call(out, scorer, case)


def _show_call(out: Console, scorer: "Scorer", case: "Case") -> None:
    from tracegrade.judges.previews import prompts_of
    from tracegrade.scoring.base import BuiltInScorer
    from tracegrade.scoring.signature import bind

    arguments = {}
    try:
        case.check_whole()
        prompts = prompts_of(scorer, case)
        if not prompts and not isinstance(scorer, BuiltInScorer):
            arguments = bind(scorer._parameters(), case)
        elif not prompts and not hasattr(scorer, "prompts"):
            scorer.score_case(case)  # type: ignore[attr-defined]  # a rule of ours, which calls nobody
    except Skip as skip:
        _say(out, f"{scorer.name} would be skipped: {skip.reason}", "yellow")
        return
    if not prompts:
        _say(out, f"{scorer.name} would run, and sends no prompt")
    if span := arguments.pop("span", None):
        arguments |= {"span.inputs": span.inputs, "span.outputs": span.outputs}
    for name, value in arguments.items():
        if name not in ("trace", "session") and value is not None:
            _say(out, f"  {name} = {value!r:.400}", "")
    for number, prompt in enumerate(prompts, 1):
        _say(out, f"{scorer.name}, prompt {number} of {len(prompts)}: {len(prompt):,} characters")
        _say(out, prompt, "")


def _say(out: Console, text: str, style: str = "bold") -> None:
    out.print(Text(plain(text), style), soft_wrap=True)
