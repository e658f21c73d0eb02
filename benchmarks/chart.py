"""The headline cells as a bar chart in SVG."""

from html import escape

from benchmarks.report import RELAY, SPEED, number
from benchmarks.results import Results
from benchmarks.subjects import BASELINE, US

_PANELS = {
    RELAY: "Pass-through of 10 KB RAG traces over gRPC",
    "sampled": "20 code scorers at 1% (the peer only relays)",
    "scored": "Three code scorers on every trace (the peers score nothing)",
}
_WIDTH, _LEFT, _BAR, _ROW = 760, 230, 440, 24


def svg(results: Results) -> str:
    """Each panel has its own scale, from zero. A whisker spans the lowest and highest run."""
    parts, y = ['<text x="16" y="28" font-size="16" font-weight="bold">Spans per CPU-second</text>'], 36
    for cell, title in _PANELS.items():
        names = [name for name in results.cells.get(cell, ()) if not name.startswith(BASELINE)]
        runs = {name: values for name in names if (values := results.values(cell, name, SPEED))}
        if not runs:
            continue
        scale = _BAR / max(map(max, runs.values()))
        y += _ROW + 4
        parts.append(f'<text x="16" y="{y}" font-weight="bold">{escape(title)}</text>')
        for name, values in runs.items():
            y += _ROW
            median = results.median(cell, name, SPEED) or 0
            low, high = _LEFT + min(values) * scale, _LEFT + max(values) * scale
            colour = "#1f6feb" if name.startswith(US) else "#afb8c1"
            parts += [
                f'<text x="{_LEFT - 8}" y="{y}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{_LEFT}" y="{y - 13}" width="{max(median * scale, 1):.1f}" height="17" fill="{colour}"/>',
                f'<path d="M{low:.1f} {y - 4.5}H{high:.1f}" stroke="#1f2328"/>',
                f'<text x="{high + 6:.1f}" y="{y}">{number(median)}</text>',
            ]
    note = f"Medians; whiskers span the runs. Each panel has its own scale. {results.machine}."
    parts.append(f'<text x="16" y="{y + 32}" font-size="11" fill="#59636e">{escape(note)}</text>')
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + 46}" viewBox="0 0 {_WIDTH} {y + 46}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">\n<rect width="100%" height="100%" fill="#fff"/>'
    )
    return "\n".join([head, *parts, "</svg>\n"])
