// The figures above the list. Each count is a link to its rows.
const MOST_CATEGORIES = 6;
const MOST_TAGS = 6;
const STATES = {
  worse: "got worse", failed: "failed", error: "had an error", better: "got better", changed: "changed",
  skipped: "had a skip", unscored: "not scored", passed: "no failure",
};

const link = (wanted, ...content) => el("button", { className: "link", onclick: () => filter(wanted) }, content);
const countLink = (n, wanted) => (n ? link(wanted, chip(wanted.state, count(n))) : el("span", "muted", "0"));
const toneOf = (metric) => (["better", "worse"].includes(metric.verdict) ? metric.verdict : "plain");

function histogram(bars) {
  const most = Math.max(...bars.map((bar) => bar.count));
  const isScale = bars[0].low === bars[0].high;
  const columns = bars.map((bar) => {
    const name = isScale ? shown(bar.low) : `${number(bar.low)} to ${number(bar.high)}`;
    const part = (tone, n) => n > 0 && mark(tone, `height: ${(22 * n) / most}px`);
    return el("div", { title: `${name}: ${count(bar.count)}, of which ${count(bar.failed)} failed` },
      part("neutral", bar.count - bar.failed), part("failed", bar.failed), isScale && el("span", "", shown(Number(bar.low.toPrecision(3)))));
  });
  const end = (value) => !isScale && el("span", "", shown(Number(value.toPrecision(3))));
  return el("div", "chart grades", end(bars[0].low), columns, end(bars.at(-1).high));
}

function stack(counts, parts) {
  return el("div", "chart stack", parts.filter((part) => counts[part]).map((part) => mark(part, `flex: ${counts[part]}`, `${part}: ${counts[part]}`)));
}

function categories(counts) {
  const lines = counts.map(([category, n, failed]) => el("div", failed ? "failed toned" : "", `${category}: ${count(n)}`));
  const rest = lines.splice(MOST_CATEGORIES);
  return [lines, rest.length > 0 && el("details", "", el("summary", "muted", `${rest.length} more`), rest)];
}

function forest(metric) {
  if (!metric.interval || metric.crashed) return "";
  // Shares have one scale, so that they can be compared. Any other metric is drawn against its own size.
  const scale = Math.max(1, ...metric.interval.map(Math.abs), ...metric.means.map(Math.abs));
  const [low, high, point] = [...metric.interval, metric.means[1] - metric.means[0]].map((x) => 50 + (48 * x) / scale);
  return el("div", `chart forest ${toneOf(metric)}`, mark("zero", ""),
    mark("range", `left: ${low}%; width: ${high - low}%`), mark("point", `left: ${point}%`));
}

function changeTable({ metrics, level }) {
  const moved = (metric, state) => countLink(rowsWith([`${state} ${metric.name}`]), { metric: metric.name, state });
  return table(
    ["Metric", "Change and its interval", "Paired rows", "Baseline", "Candidate", "Change", "p", "Rows worse", "Rows better", "Verdict"],
    metrics.map((metric) => {
      const changed = rowsWith([`changed ${metric.name}`]);
      return [
        [link({ metric: metric.name }, metric.name), metric.upward === false && el("small", "muted", "lower is better"),
          changed > 0 && el("small", "muted", "no known direction; ", link({ metric: metric.name, state: "changed" }, `${count(changed)} changed`))],
        metric.crashed ? el("span", "failed toned", `The candidate crashed or gave no answer on ${count(metric.crashed)}`) : forest(metric),
        `${count(metric.pairs)} of ${count(data.total)}`, number(metric.means?.[0]), number(metric.means?.[1]),
        [number(metric.means && metric.means[1] - metric.means[0], true),
          metric.interval && el("small", { className: "muted", title: `${shown(level * 100)}% interval` }, range(metric.interval, true))],
        metric.p === null ? "–" : metric.p < 0.001 ? "< 0.001" : number(metric.p),
        moved(metric, "worse"), moved(metric, "better"), chip(`verdict ${toneOf(metric)}`, metric.verdict),
      ];
    }));
}

function metricTable() {
  return table(
    ["Metric", "Results", "Mean", "95% interval", "Scored", "Failed", "Skipped", "Errors"],
    data.metrics.map((metric) => [
      link({ metric: metric.name }, metric.name),
      metric.histogram ? histogram(metric.histogram) : stack(metric, ["passed", "neutral", "failed", "error", "skipped"]),
      [(metric.mean !== null || !metric.categories.length) && number(metric.mean), categories(metric.categories)],
      range(metric.interval), count(metric.passed + metric.failed + metric.neutral),
      ...["failed", "skipped", "error"].map((state) => countLink(metric[state], { metric: metric.name, state })),
    ]));
}

function cause({ who, metric, state, count: total, commonest }) {
  const others = total - commonest.reduce((sum, [, n]) => sum + n, 0);
  const reasons = [...commonest.map(([reason, n]) => `${count(n)} × ${reason}`), ...(others ? [`${count(others)} for other reasons`] : [])];
  return el("p", "cause", link({ metric, state }, chip(state, metric ? `${who}: ${state}` : who)), ` ${reasons.join("; ")}`);
}

function tagTable() {
  const states = ["failed", "error", ...(data.comparison ? ["worse"] : [])];
  const card = table(
    ["Tag", "Share that failed", "Rows", "Failed", "Errors", ...(data.comparison ? ["Got worse"] : []), "Fails most"],
    data.tags.map((tag) => [
      link({ tag: tag.name }, tag.name),
      el("div", "share", stack({ failed: tag.failed, skipped: tag.rows - tag.failed }, ["failed", "skipped"]), `${shown(Number(((100 * tag.failed) / tag.rows).toPrecision(3)))}%`),
      count(tag.rows), ...states.map((state) => countLink(tag[state], { tag: tag.name, state })),
      tag.failsMost.map(([metric, n]) => link({ tag: tag.name, metric, state: "failed" }, `${metric} (${count(n)})`)),
    ]));
  for (const bar of card.querySelectorAll(".stack i")) bar.title = "";
  const rest = [...card.querySelectorAll("tr")].slice(MOST_TAGS + 1);
  for (const line of rest) line.hidden = true;
  const more = el("button", {
    className: "link muted",
    onclick() {
      for (const line of rest) line.hidden = false;
      rest[0].querySelector("button").focus();
      more.remove();
    },
  }, `${count(rest.length)} more tags`);
  return el("section", { id: "tags" }, el("h2", "", "By tag"), card, rest.length > 0 && el("p", "", more));
}

function heading(title) {
  document.title = `${title} · tracegrade`;
  const facts = [new Date(data.time).toLocaleString(), data.model, `run ${data.runId}`].filter(Boolean);
  byId("head").append(el("h1", "", title), el("p", "muted", facts.join(" · ")));
}

function summary() {
  const { comparison } = data;
  heading(comparison ? `${data.label} against ${comparison.baseline}` : `Evaluation ${data.label}`);
  const tile = (state, n, text) => el("button", { className: `tile ${state}`, onclick: () => filter({ state }) }, el("b", "", count(n)), text);
  const notes = [...comparison?.notes ?? []];
  if (data.rows.length < data.total) notes.unshift(`The list holds ${count(data.rows.length)} of ${count(data.total)} rows: some of each outcome, and then failing ones. Figures cover all.`);
  byId("head").append(
    el("div", "tiles", tile("", data.total, "rows"),
      Object.keys(STATES).filter((state) => data.states[state]).map((state) => tile(state, data.states[state], STATES[state]))),
    ...data.gates.map(([state, condition, detail]) => el("p", "", chip(state, state), ` ${condition}: ${detail}`)),
    ...notes.map((note) => el("p", "muted", note)),
  );
  byId("summary").append(el("div", "",
    comparison && [el("h2", "", "Change on paired rows"), changeTable(comparison)],
    el("h2", "", comparison ? "Candidate" : "Metrics"), metricTable(), data.causes.map(cause), data.tags.length > 0 && tagTable()));
  byId("help").append("Agree or disagree with a verdict to label it. Download the labels, and give the file to ",
    el("code", "", "load_labels()"), " to align a judge.");
}

function reviewIntroduction() {
  heading(`Review of ${data.scorer}`);
  byId("head").append(el("p", "", `${count(data.rows.length)} live traces, in random order. Say what ${data.scorer} should have given each. `,
    "Its verdict shows once you have answered. The corrected pass rate keeps your first answer, and a judge learns from your last."));
  byId("help").append("Answer them all, in order, and download the labels. Then run ", el("code", "", `tracegrade runs label ${LABEL_FILE}`),
    " and ", el("code", "", "tracegrade report"), ".");
}
