"""The report in a terminal. Users' text goes through `plain`, so it stays text."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from tracegrade.evaluation.report.display import counted, number, plain, say, table
from tracegrade_collector.report.canary import NOT_WORSE, UNDECIDED, WORSE
from tracegrade_collector.report.rates import Json

_BLOCKS, _ASCII_BLOCKS = "▁▂▃▄▅▆▇█", "_.-=+*#@"
_CAUSES_SHOWN, _VALUES_SHOWN, _CATEGORIES_SHOWN = 5, 20, 10
_STYLES = {WORSE: "bold red", UNDECIDED: "bold yellow", NOT_WORSE: "bold green"}


def show(document: Json, out: Console) -> None:
    if document["traces"]:
        span = f"{_moment(document['first'])} to {_moment(document['last'])}"
        traces = counted(document["traces"], "scored trace")
        say(out, f"{document['service'] or 'All services'}: {traces}, {span}", "bold")
    for name, scorer in document["scorers"].items():
        out.print()
        out.print(plain(name, "bold cyan") + Text("  ") + _headline(scorer))
        chart = _Chart(document, _ASCII_BLOCKS if out.options.ascii_only else _BLOCKS)
        for part in (*_rates(scorer, chart), *_slices(scorer), *_causes(scorer), *_people(scorer)):
            _indented(part, out)
    if "comparison" in document:
        out.print()
        _comparison(document["comparison"], out)


def _indented(part: RenderableType, out: Console) -> None:
    for segments in out.render_lines(part, out.options.update_width(out.width - 2), pad=False):
        line = Text.assemble("  ", *((each.text, each.style or "") for each in segments))
        line.rstrip()
        out.print(line, soft_wrap=True)


class _Chart:
    """One character for each period."""

    def __init__(self, document: Json, blocks: str) -> None:
        self._blocks, self._step = blocks, document["period_seconds"]
        self._times = range(int(document["first"] // self._step * self._step), int(document["last"]) + 1, self._step)

    def line(self, values: dict[int, float], low: float) -> str:
        width = max(values.values()) - low or 1
        heights = {time: round((value - low) / width * (len(self._blocks) - 1)) for time, value in values.items()}
        return "".join(self._blocks[heights[time]] if time in heights else " " for time in self._times)


def _headline(scorer: Json) -> Text:
    if scorer["pass_rate"] is not None:
        counts = f"{scorer['failed']:,} of {scorer['passed'] + scorer['failed']:,} failed"
        return Text.assemble((f"{_percent(scorer['pass_rate'])} pass", "bold"), f" ({_range(scorer)}), {counts}")
    if scorer["numbers"] or scorer["categories"]:
        return Text("neither passes nor fails", "dim")
    return Text("no verdict in the random sample, so no rate", "yellow")


def _rates(scorer: Json, chart: _Chart) -> Iterator[RenderableType]:
    failing = {each["time"]: 1 - each["pass_rate"] for each in scorer["over_time"] if each["pass_rate"] is not None}
    means = {each["time"]: each["mean"] for each in scorer["over_time"] if each["mean"] is not None}
    if len(failing) > 1 and scorer["failed"]:
        peak = f" 0 to {_percent(max(failing.values()))}"
        yield Text.assemble("failures over time ", (chart.line(failing, 0), "red"), (peak, "dim"))
    elif len(means) > 1:
        low, high = min(means.values()), max(means.values())
        yield Text.assemble("mean over time ", (chart.line(means, low), "blue"), (f" {low:.4g} to {high:.4g}", "dim"))
    if numbers := scorer["numbers"]:
        yield Text("mean {mean:.4g}, median {median:.4g}, 90% from {p5:.4g} to {p95:.4g}".format(**numbers))
    if categories := scorer["categories"]:
        shares = [f"{each['value']} {_percent(each['share'])}" for each in categories]
        yield plain(", ".join(_first(shares, _CATEGORIES_SHOWN)), limit=1200)
    if targeted := sum(scorer["targeted"].values()):
        yield Text(
            f"{scorer['targeted']['failed']:,} of {targeted:,} targeted verdicts failed; no rate counts them", "dim"
        )
    if scorer["skipped"] or scorer["errors"]:
        yield Text(f"{scorer['skipped']:,} skipped, {counted(scorer['errors'], 'error')}", "yellow")
    for version in scorer["versions"][1:][-3:]:
        yield plain(f"The scorer changed at {_moment(version['time'])}, to version {version['version']}", "yellow")
    for key, groups in scorer["by"].items():
        if not groups:
            continue
        shown = table(
            "", *(["pass", "95% interval", "failed", "of"] if scorer["interval"] else []), *["mean"] * bool(numbers)
        )
        shown.columns[0].header = plain(key)
        for each in groups[:_VALUES_SHOWN]:
            cells = [_percent(each["pass_rate"]), _range(each), *_counts(each)] if scorer["interval"] else []
            shown.add_row(plain(each["value"] or "(none)"), *cells, *[number(each["mean"])] * bool(numbers))
        yield Text()
        yield shown
        if len(groups) > _VALUES_SHOWN:
            yield Text(f"and {len(groups) - _VALUES_SHOWN:,} better ones, which --html and --json have", "dim")


def _slices(scorer: Json) -> Iterator[RenderableType]:
    if not scorer["failed"]:
        return
    if not scorer["slices"]:
        yield Text("No slice fails more than chance would explain.", "dim")
        return
    yield Text("\nWhere failures gather", "bold")
    lines = _grid()
    for place, each in enumerate(scorer["slices"], 1):
        rate = f"{_percent(each['pass_rate'])} pass ({_range(each)}), against {_percent(each['rest_pass_rate'])}"
        size = "{} of {} failed: ".format(*_counts(each))
        size += f"{each['share_of_failures']:.0%} of failures, in {_percent(each['share_of_traces'])} of traces"
        if cause := each["cause"]:
            size += f"; {cause['share']:.0%} have cause {cause['number']}"
        lines.add_row(f"{place}.", plain(_where(each["where"]), "red"))
        lines.add_row("", Text(f"{rate} elsewhere\n{size}"))
        if each["also"]:
            lines.add_row("", plain(f"goes with {_where(each['also'])}", "dim"))
    yield lines


def _causes(scorer: Json) -> Iterator[RenderableType]:
    if causes := scorer["causes"][:_CAUSES_SHOWN]:
        yield Text("\nWhy", "bold")
        lines = _grid(numbers=3)
        for place, each in enumerate(causes, 1):
            lines.add_row(f"{place}.", f"{each['count']:,}", f"{each['share']:.0%}", plain(each["summary"]))
            about = "; ".join(filter(None, [", ".join(each["keywords"]), f"trace {each['trace_ids'][0]}"]))
            lines.add_row("", "", "", plain(about, "dim"))
        yield lines
    failures = scorer["failed"] + scorer["targeted"]["failed"]
    if others := failures - scorer["without_rationale"] - sum(each["count"] for each in causes):
        yield Text(f"and {counted(others, 'failure')} with rarer causes", "dim")
    if scorer["without_rationale"]:
        newest = f"The newest failure is trace {scorer['trace_ids'][0]}"
        yield Text(f"No rationale is kept for {counted(scorer['without_rationale'], 'failure')}. {newest}", "dim")


def _people(scorer: Json) -> Iterator[RenderableType]:
    for each in scorer["agreement"]:
        matrix = each["matrix"]
        yield Text("\n") + plain("Against a review" if each["review"] else f"Against people's {each['label']}", "bold")
        kappa = "-" if each["kappa"] is None else f"{each['kappa']:.2f}"
        if each["caught"] is None:
            caught = "People failed none"
        elif each["review"]:
            caught = f"Scaled to all traffic, it catches {each['caught']:.0%} of their failures"
        else:
            theirs = matrix["both_failed"] + matrix["only_people_failed"]
            caught = f"It caught {matrix['both_failed']:,} of their {counted(theirs, 'failure')} ({each['caught']:.0%})"
        yield Text(f"{caught}. Kappa {kappa}, raw agreement {each['agreed']:.0%}.")
        if each["targeted"]:
            yield Text(f"Of these {each['count']:,} verdicts, {each['targeted']:,} were targeted.", "dim")
        shown = table("", "people passed", "people failed")
        shown.add_row("judge passed", f"{matrix['both_passed']:,}", f"{matrix['only_people_failed']:,}")
        shown.add_row("judge failed", f"{matrix['only_judge_failed']:,}", f"{matrix['both_failed']:,}")
        yield shown
        if each["review"]:
            corrected = scorer["corrected"]
            rate = f"Corrected for the judge's errors: {_percent(corrected['pass_rate'])} pass"
            basis = f"where the judge says {_percent(corrected['judge_pass_rate'])}"
            yield Text.assemble((rate, "bold"), f" ({_range(corrected)}), {basis}")
    if scorer["corrected"] and (missing := scorer["review"]["missing"]):
        yield Text(f"{missing:,} drawn traces were gone, so that holds for traces like those that were kept.", "yellow")
    if (review := scorer["review"]) and review["labelled"] < review["drawn"]:
        need = "" if scorer["corrected"] else " A corrected rate needs labels on both passes and failures."
        yield Text(
            f"{review['labelled']:,} of {review['drawn']:,} verdicts drawn for review are labelled.{need}", "yellow"
        )


def _comparison(comparison: Json, out: Console) -> None:
    candidate, baseline, verdict = comparison["candidate"], comparison["baseline"], comparison["verdict"]
    if comparison["scorers"]:
        shown = table("scorer", "candidate", "of", "baseline", "of", "change", "interval", "verdict")
        for name, each in comparison["scorers"].items():
            sides = [(_percent(each[side]["pass_rate"]), _counts(each[side])[1]) for side in ("candidate", "baseline")]
            points = [f"{100 * x:+.1f}" for x in (each["change"], *each["interval"])] if each["interval"] else []
            change = (points[0], " to ".join(points[1:])) if points else ("-", "-")
            shown.add_row(plain(name), *sides[0], *sides[1], *change, Text(each["verdict"], _STYLES[each["verdict"]]))
        out.print(shown)
    notes = [f"{name}: {each['note']}" for name, each in comparison["scorers"].items() if each["note"]]
    for note in [comparison["note"]] if comparison["note"] else notes:
        say(out, note, "yellow", 600)
    new = f"{comparison['key']}={candidate}"
    if verdict == UNDECIDED:
        say(out, f"Too little to tell whether {new} is worse than {baseline}", _STYLES[verdict])
    else:
        say(out, f"{new} is {verdict} than {baseline}", _STYLES[verdict])


def _grid(numbers: int = 1) -> Table:
    grid = Table.grid(padding=(0, 1))
    for _ in range(numbers):
        grid.add_column(justify="right")
    grid.add_column(overflow="fold")
    return grid


def _first(items: Sequence[str], most: int) -> list[str]:
    return [*items[:most], f"and {len(items) - most} more"] if len(items) > most else list(items)


def _where(where: dict[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in where.items())


def _counts(figures: Json) -> tuple[str, str]:
    return f"{figures['failed']:,}", f"{figures['passed'] + figures['failed']:,}"


def _percent(share: float | None) -> str:
    """With the digits that it takes to keep a rare failure from rounding away."""
    if share is None:
        return "-"
    nearest = min(share, 1 - share)
    return f"{share:.{1 if not 0 < nearest < 0.001 else 2 if nearest > 0.0001 else 4}%}"


def _range(figures: Json) -> str:
    return " to ".join(map(_percent, figures["interval"])) if figures["interval"] else "-"


def _moment(time: float) -> str:
    return datetime.fromtimestamp(time).strftime("%Y-%m-%d %H:%M")
