"""What the webhook is sent. It names services, scorers and shared attributes, and holds no content of a trace."""

import html
import re
from collections.abc import Sequence
from typing import Any

from tracegrade.text import escaped
from tracegrade_collector.alerts.sequential import Count
from tracegrade_collector.alerts.watch import EXAMPLES, WHOLE, Ending, Incident
from tracegrade_collector.report.slices import Slice, slices_of
from tracegrade_collector.results import Verdict
from tracegrade_collector.results.batch import Batch, Notice
from tracegrade_collector.results.table import Results

Message = dict[str, Any]
_MAX_VERDICTS = 5000
# Slack needs angle brackets for a mention, but products that copy its webhooks do not.
_MENTION = re.compile(r"@(?=channel|here|everyone|all)", re.IGNORECASE)
_ENDINGS = {
    Ending.GONE: "the traffic that failed {scorer} more often has stopped",
    Ending.LASTED: "{scorer} has failed more often for a day, and that rate is now taken as its baseline",
    Ending.NEW_VERSION: "{scorer} has a new version, whose baseline is being learned",
}


def rise(notice: Notice, incident: Incident, recent: Sequence[Batch], verdicts: int) -> Message:
    """`recent` has the last rows, and `verdicts` says how many have come since the rise began. It takes a moment."""
    part = "" if incident.part == WHOLE else " with {}={}".format(*incident.part)
    lines = [
        f"{notice.service}: {notice.scorer} fails more often{part}: {_share(incident.window)}, against "
        f"{incident.baseline.rate:.1%} before."
    ]
    worst, trace_ids = _worst_slice(Results.of(recent, notice.service), notice.scorer, verdicts)
    if worst:
        count = Count(worst.passed + worst.failed, worst.failed)
        lines.append(f"Worst slice: {worst}: {_share(count)}, against {worst.rest_rate:.1%} elsewhere.")
    examples = [trace_id.hex() for trace_id in trace_ids or incident.trace_ids]
    lines.append(f"Example traces: {', '.join(examples)}")
    return _message(notice, lines, examples) | {"slice": worst and worst.where}


def end(notice: Notice, incident: Incident) -> Message:
    if incident.ending in _ENDINGS:
        news = _ENDINGS[incident.ending].format(scorer=notice.scorer)
    else:
        news = f"{notice.scorer} has recovered. It fails {_share(incident.calm or Count())}"
    return _message(notice, [f"{notice.service}: {news}."], []) | {"reason": incident.ending}


def _message(notice: Notice, lines: list[str], trace_ids: list[str]) -> Message:
    return {
        "text": _MENTION.sub("@\u200b", "\n".join(html.escape(escaped(line), quote=False) for line in lines)),
        "mrkdwn": False,
        "unfurl_links": False,
        "status": "resolved" if notice.ended else "firing",
        "service": notice.service,
        "scorer": notice.scorer,
        "trace_ids": trace_ids,
    }


def _share(count: Count) -> str:
    return f"{count.failures:,.0f} of {count.verdicts:,.0f} ({count.rate:.1%})"


def _worst_slice(results: Results, scorer: str, verdicts: int) -> tuple[Slice | None, list[bytes]]:
    if (scores := results.scorers.get(scorer)) is None:
        return None, []
    graded = (Verdict.PASSED, Verdict.FAILED)
    rows = [row for row, verdict in enumerate(scores.verdicts) if verdict in graded and scores.sampled[row]]
    # A new release shows only beside the traffic before it. An old slice that has got worse shows best without that.
    for count in 2 * verdicts + 200, verdicts:
        last = rows[-min(count, _MAX_VERDICTS) :]
        traces = [(results.attributes_of(row), scores.verdicts[row] == Verdict.FAILED) for row in last]
        for worst in slices_of(traces)[:1]:
            within = [failed and worst.where.items() <= attributes.items() for attributes, failed in traces]
            failures = [results.trace_id(row) for row, is_in in zip(last, within, strict=True) if is_in]
            return worst, failures[::-1][:EXAMPLES]
    return None, []
