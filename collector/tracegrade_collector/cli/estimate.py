"""`tracegrade estimate`"""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import msgspec

from tracegrade.errors import ConfigError
from tracegrade.filters.rules import cycles_among, doubts_about
from tracegrade.judges.client.call import BYTES_A_TOKEN
from tracegrade.loading import LiveScorer, load
from tracegrade.paths import data_dir
from tracegrade.registry.spec import read_sources
from tracegrade.text import escaped
from tracegrade.traces import read_traces
from tracegrade_collector.budget import Price, parse_prices
from tracegrade_collector.cli._estimate import NO_MODEL, Amount, Estimate, Spending

PER = 1000  # traces


@click.command("estimate")
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--scorers",
    "specs",
    multiple=True,
    help="As in TRACEGRADE_SCORERS: safety@0.1,checks.py  [default: those that a collector would run here]",
)
@click.option(
    "--prices",
    envvar="TRACEGRADE_PRICES",
    default="",
    help="Per million tokens, as openai:/MODEL=INPUT/OUTPUT.  [default: TRACEGRADE_PRICES]",
)
@click.option(
    "--reply-tokens",
    type=click.IntRange(0),
    default=100,
    show_default=True,
    help="What a chat model writes for a verdict, with its thinking.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(file: Path, specs: tuple[str, ...], prices: str, reply_tokens: int, as_json: bool) -> None:
    """Estimate what judges would spend on traces like those in FILE.

    It builds the prompts that would be sent, needs no key, and calls nobody. FILE is as for `tracegrade inspect`.
    """
    known_prices = parse_prices(prices)
    scorers = _load(specs)  # first, since a scorer file may register a dialect
    if not (traces := read_traces(file)):
        raise ConfigError(f"{file} has no spans.")
    estimate = Estimate(scorers, known_prices, reply_tokens)
    estimate.add(traces)
    spending = estimate.spending
    rows = {name: _row([one], PER / len(traces), known_prices) for name, one in spending.items()}
    total = _row(list(spending.values()), PER / len(traces), known_prices)
    notes = list(_notes(scorers, spending, known_prices, reply_tokens))
    if as_json:
        described = {"traces": len(traces), "per": PER, "scorers": rows, "total": total, "notes": notes}
        click.echo(msgspec.json.format(msgspec.json.encode(described)))
        return
    lines = [f"For each {PER:,} traces like the {len(traces):,} in {file}:", ""]
    for line in (*lines, *_table([*rows.items(), ("total", total)], bool(known_prices)), "", *notes):
        click.echo(escaped(line))


def _load(specs: tuple[str, ...]) -> list[LiveScorer]:
    if specs:
        sources = read_sources(",".join(specs), None)
    else:
        sources = read_sources(os.environ.get("TRACEGRADE_SCORERS", ""), data_dir())
    if not (scorers := [live for live in load(sources, check=False) if live.is_started]):
        raise ConfigError("No scorer would run. Name some with a rate above 0, as in --scorers safety@0.1,checks.py")
    for cycle in cycles_among({live.scorer.name: live.also_when for live in scorers}).values():
        raise ConfigError(cycle)
    return scorers


def _row(spent: Sequence[Spending], scale: float, prices: Mapping[str, Price]) -> dict[str, Any]:
    """Each figure as its least and its most. Money is None if a model has no price."""
    least = most = Amount()
    for one in spent:
        least, most = least.plus(one.least, scale), most.plus(one.most, scale)
    row: dict[str, Any] = {
        name: sorted((round(low, 6), round(high, 6)))
        for name, low, high in zip(Amount._fields, least, most, strict=True)
    }
    return row if all(one.models <= prices.keys() for one in spent) else row | {"money": None}


def _table(rows: Sequence[tuple[str, Mapping[str, Any]]], has_prices: bool) -> Iterator[str]:
    columns = [name for name in Amount._fields if has_prices or name != "money"]
    cells = [["SCORER", *(name.replace("_", " ").upper() for name in columns)]]
    cells += [[escaped(scorer), *(_cell(row[name], name) for name in columns)] for scorer, row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    for scorer, *figures in cells:
        yield "  ".join([scorer.ljust(first), *map(str.rjust, figures, widths)])


def _cell(bounds: Sequence[float] | None, column: str) -> str:
    if bounds is None:
        return "no price"
    digits, small = (2, 1) if column == "money" else (0, 10)
    texts = (f"{bound:,.{digits + 2 if 0 < bound < small else digits}f}" for bound in bounds)
    return " to ".join(dict.fromkeys(texts))


def _notes(
    scorers: Sequence[LiveScorer], spending: Mapping[str, Spending], prices: Mapping[str, Price], reply_tokens: int
) -> Iterator[str]:
    of_traces = [live.scorer.name for live in scorers if not live.scorer.is_session_level_scorer]
    for live in scorers:
        name, spent = live.scorer.name, spending[live.scorer.name]
        unit = "traces" if name in of_traces else "sessions"
        yield from doubts_about(name, live.filter_string, live.also_when, of_traces)
        left_out = {"filtered": spent.filtered} | {f"skipped as {code}": n for code, n in spent.skips.most_common()}
        if counts := [f"{count:,} {why}" for why, count in left_out.items() if count]:
            yield f"{name}: of the file's {unit}, these cost nothing: {', '.join(counts)}."
        if unit == "sessions":
            yield f"{name}: each session counts once, with the turns that the file has."
        if spent.least.calls != spent.most.calls and live.also_when:
            yield f"{name}: its rule needs results that are not known yet, so the range is from no match to all."
        if live.suspect_rate:
            alone = ", and to share no request" if live.scorer.shares_calls() else ""
            yield f"{name}: suspects are taken to be as long as other traces{alone}."
    if sharing := [name for name, spent in spending.items() if spent.shares_calls]:
        yield f"These share requests, and each bears an even part: {', '.join(sharing)}."
    if unseen := [name for name, spent in spending.items() if spent.runs_unseen_code]:
        yield f"Your own code was not run, so any model calls in these are not counted: {', '.join(unseen)}."
    if not (models := {model for spent in spending.values() for model in spent.models}):
        return
    if NO_MODEL in models:
        yield "For money, name the judges' model with TRACEGRADE_JUDGE_MODEL, and give its price with --prices."
    elif unpriced := sorted(models - prices.keys()):
        yield f"For money, give prices per million tokens: --prices {','.join(f'{m}=INPUT/OUTPUT' for m in unpriced)}"
    yield (
        f"A token is taken to be {BYTES_A_TOKEN} bytes, and a chat verdict {reply_tokens} tokens (--reply-tokens), "
        "which is too few for a model that thinks. Caches and a budget would lower the figures."
    )
