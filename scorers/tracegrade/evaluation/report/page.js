const PAGE = 50;
const MOST_CATEGORIES = 6;
const MOST_CHIPS = 3;
const STATES = {
  worse: "got worse", failed: "failed", error: "had an error", better: "got better", skipped: "had a skip",
  unscored: "not scored", passed: "no failure",
};

const valueOf = (result) => (["error", "skipped"].includes(result.state) ? result.state : shown(result.value));

// Summary

const metricLink = (name) => el("button", { className: "link", onclick: () => filter(name, "") }, name);

function distribution(metric) {
  if (metric.histogram) {
    const { low, high, counts } = metric.histogram;
    const bars = counts.map((n) => mark("", `height: ${(100 * n) / Math.max(...counts)}%`, `${n} values`));
    return el("div", "chart bars", el("span", "", shown(low)), bars, el("span", "", shown(high)));
  }
  const parts = ["passed", "neutral", "failed", "error", "skipped"].filter((part) => metric[part]);
  return el("div", "chart stack", parts.map((part) => mark(part, `flex: ${metric[part]}`, `${part}: ${metric[part]}`)));
}

function categories(counts) {
  const lines = counts.map(([category, n]) => el("div", "", `${category}: ${count(n)}`));
  const rest = lines.splice(MOST_CATEGORIES);
  return [lines, rest.length > 0 && el("details", "", el("summary", "muted", `${rest.length} more`), rest)];
}

function forest(metric) {
  if (!metric.interval) return "";
  // Shares have one scale, so that they can be compared. Any other metric is drawn against its own size.
  const scale = Math.max(1, ...metric.interval.map(Math.abs), ...metric.means.map(Math.abs));
  const [low, high, point] = [...metric.interval, metric.means[1] - metric.means[0]].map((x) => 50 + (48 * x) / scale);
  return el("div", `chart forest ${toneOf(metric)}`, mark("zero", ""),
    mark("range", `left: ${low}%; width: ${high - low}%`), mark("point", `left: ${point}%`));
}
const toneOf = (metric) => (["better", "worse"].includes(metric.verdict) ? metric.verdict : "plain");

function summary() {
  const { comparison } = data;
  const title = comparison ? `${data.label} against ${comparison.baseline}` : `Evaluation ${data.label}`;
  document.title = `${title} · tracegrade`;
  const facts = [new Date(data.time).toLocaleString(), data.model, `run ${data.runId}`].filter(Boolean);
  const tile = (state, n, text) => el("button", { className: `tile ${state}`, onclick: () => filter("", state) }, el("b", "", count(n)), text);
  byId("head").append(
    el("h1", "", title),
    el("p", "muted", facts.join(" · ")),
    el("div", "tiles", tile("", data.total, "rows"),
      Object.keys(STATES).filter((state) => data.states[state]).map((state) => tile(state, data.states[state], STATES[state]))),
    ...data.gates.map(([state, condition, detail]) => el("p", "", chip(state, state), ` ${condition}: ${detail}`)),
    ...data.notes.map((note) => el("p", "muted", note)),
  );
  if (comparison) {
    const level = `${shown(comparison.level * 100)}% interval`;
    byId("summary").append(el("h2", "", "Change on paired rows"), table(
      ["Metric", "Change and its interval", "Baseline", "Candidate", "Change", "p", "Rows worse", "Rows better", "Verdict"],
      comparison.metrics.map((metric) => [
        [metricLink(metric.name), !metric.upward && el("div", "muted", "lower is better")], forest(metric),
        number(metric.means?.[0]), number(metric.means?.[1]),
        [number(metric.means && metric.means[1] - metric.means[0], true), metric.interval && el("small", { className: "muted", title: level }, range(metric.interval, true))],
        metric.p === null ? "–" : metric.p < 0.001 ? "< 0.001" : metric.p.toFixed(3),
        count(metric.worse), count(metric.better), chip(toneOf(metric), metric.verdict),
      ])));
  }
  byId("summary").append(el("h2", "", comparison ? "Candidate" : "Metrics"), table(
    ["Metric", "Results", "Mean", "95% interval", "Scored", "Failed", "Skipped", "Errors"],
    data.metrics.map((metric) => [
      metricLink(metric.name), distribution(metric),
      [(metric.mean !== null || !metric.categories.length) && number(metric.mean), categories(metric.categories)],
      range(metric.interval), count(metric.passed + metric.failed + metric.neutral),
      ...["failed", "skipped", "error"].map((state) => (metric[state] ? chip(state, count(metric[state])) : el("span", "muted", "0"))),
    ])));
}

// Labels. They are kept in the browser too, where it allows that, so that a reload loses none.

const storageKey = `tracegrade-labels-${data.runId}`;
let labels = new Map();
try {
  labels = new Map(JSON.parse(localStorage.getItem(storageKey)));
} catch {}
const completeLabels = () => [...labels.values()].filter((label) => label.value !== null);

function labelsChanged() {
  const ready = completeLabels().length;
  Object.assign(byId("download"), { disabled: !ready, textContent: ready ? `Download labels (${ready})` : "Download labels" });
  try {
    localStorage.setItem(storageKey, JSON.stringify([...labels]));
  } catch {}
}

function opposite(value) {
  if (typeof value === "boolean") return !value;
  return new Map([["yes", "no"], ["no", "yes"], ["pass", "fail"], ["fail", "pass"]]).get(String(value).toLowerCase()) ?? null;
}

function vote(row, result) {
  const key = `${row.traceId} ${result.name}`;
  const isNumber = typeof result.value === "number";
  const value = el("input", { type: isNumber ? "number" : "text", step: "any", placeholder: "The right value", ariaLabel: "The right value" });
  const why = el("input", { placeholder: "Why? The judge learns from this.", ariaLabel: "Why" });
  const note = el("div", "note", value, why);
  const buttons = [true, false].map((agrees) => el("button", {
    className: agrees ? "passed" : "failed",
    onclick() {
      if (labels.get(key)?.agrees === agrees) labels.delete(key);
      else labels.set(key, { trace_id: row.traceId, name: result.name, value: agrees ? result.value : opposite(result.value), agrees });
      labelsChanged();
      draw();
      if (!note.hidden) (value.hidden ? why : value).focus();
    },
  }, agrees ? "Agree" : "Disagree"));
  function draw() {
    const label = labels.get(key);
    buttons.forEach((button, at) => button.setAttribute("aria-pressed", label?.agrees === (at === 0)));
    note.hidden = label?.agrees !== false;
    value.hidden = opposite(result.value) !== null;
    value.value = label?.value ?? "";
    why.value = label?.rationale ?? "";
  }
  value.oninput = () => {
    labels.get(key).value = value.value.trim() === "" ? null : isNumber ? value.valueAsNumber : value.value.trim();
    labelsChanged();
  };
  why.oninput = () => {
    labels.get(key).rationale = why.value;
    labelsChanged();
  };
  draw();
  return [el("div", "vote", buttons), note];
}

byId("download").onclick = () => {
  const lines = completeLabels().map(({ agrees, ...label }) => `${JSON.stringify(label)}\n`);
  const href = URL.createObjectURL(new Blob(lines, { type: "application/x-ndjson" }));
  el("a", { href, download: `labels-${data.runId.slice(0, 8)}.jsonl` }).click();
};

// Rows

function rowBody(row) {
  const text = (heading, content) => content !== null && content !== undefined && el("div", "", el("h3", "", heading), el("div", "text", content));
  const folded = (heading, items) => items?.length > 0 && el("details", "", el("summary", "muted", heading), items.map((item) => el("div", "text", item)));
  const steps = (row.steps ?? []).map(([type, name, ms, status]) => `${name} · ${type} · ${shown(Math.round(ms * 10) / 10)} ms${status === "ERROR" ? " · error" : ""}`);
  const rank = (result) => (row.changes[result.name] === "worse" ? -1 : ["failed", "error", "neutral", "passed", "skipped"].indexOf(result.state));
  const results = [...row.results].sort((a, b) => rank(a) - rank(b)).map((result) => {
    const before = row.baseline?.results.filter((old) => old.name === result.name) ?? [];
    const was = before.length === 1 && valueOf(before[0]) !== valueOf(result) && before[0];
    return el("div", "result", el("b", "", result.name), el("div", "", chip(result.state, valueOf(result))),
      el("div", "", result.text, was && el("div", "muted", `Baseline: ${valueOf(was)}${was.text ? `. ${was.text}` : ""}`)),
      result.takesLabel && vote(row, result));
  });
  return el("div", "body",
    el("div", "texts", text("Inputs", row.inputs), text("Baseline's outputs", row.baseline?.outputs),
      text(row.baseline ? "Candidate's outputs" : "Outputs", row.outputs), text("Expectations", row.expectations),
      text("predict_fn raised", row.predictError), text("No answer", row.noAnswer)),
    el("div", "", results),
    folded(`Retrieved documents (${row.documents?.length})`, row.documents),
    folded("Spans", steps.length > 1 && [steps.join("\n")]),
    el("div", "muted", [`trace ${row.traceId}`, ...Object.entries(row.tags).map((pair) => pair.join(": "))].join(" · ")));
}

function rowCard(row, open) {
  const notable = new Map(Object.entries(row.changes).map(([name, way]) => [name, chip(way, `${name} ${way}`)]));
  for (const result of row.results) {
    if (["failed", "error"].includes(result.state) && !notable.has(result.name)) {
      notable.set(result.name, chip(result.state, `${result.name}: ${valueOf(result)}`));
    }
  }
  const isGood = (node) => node.classList.contains("better");
  const chips = [...notable.values()].sort((a, b) => isGood(a) - isGood(b));
  if (chips.length > MOST_CHIPS + 1) chips.splice(MOST_CHIPS, Infinity, chip("plain", `+${chips.length - MOST_CHIPS}`));
  const card = el("details", `row ${row.states[0]}`, el("summary", "", el("span", "muted", `#${row.number}`),
    el("span", "preview", (row.inputs ?? row.traceId).slice(0, 300).replace(/\n+/g, " · ")), chips,
    !notable.size && chip(row.states[0], STATES[row.states[0]])));
  const fill = () => card.open && card.children.length === 1 && card.append(rowBody(row));
  Object.assign(card, { ontoggle: fill, open });
  fill();
  return card;
}

function matches(row, name, state, words) {
  const scorer = data.metrics.find((metric) => metric.name === name)?.scorer;
  const results = row.results.filter((result) => !name || result.name === name || (result.scorer === scorer && ["error", "skipped"].includes(result.state)));
  const changes = Object.entries(row.changes).filter(([changed]) => !name || changed === name).map(([, way]) => way);
  const own = results.map((result) => result.state);
  const states = name ? [...own, ...changes] : [...row.states, ...own.filter((each) => each === "skipped")];
  if (name && !results.length) return false;
  if (state && !states.includes(state)) return false;
  row.haystack ??= [row.inputs, row.outputs, row.expectations, row.predictError, row.traceId, ...Object.entries(row.tags).flat(),
    ...row.results.map((result) => result.text)].join("\n").toLowerCase();
  return words.every((word) => row.haystack.includes(word));
}

let found = [];
function showMore() {
  const at = byId("rows").children.length;
  byId("rows").append(...found.slice(at, at + PAGE).map((row, index) => rowCard(row, at + index === 0)));
  byId("more").hidden = at + PAGE >= found.length;
}
function refresh() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  found = data.rows.filter((row) => matches(row, byId("metric").value, byId("state").value, words));
  byId("count").textContent = `${count(found.length)} of ${count(data.rows.length)}`;
  byId("rows").replaceChildren();
  showMore();
}
function filter(name, state) {
  byId("metric").value = name;
  byId("state").value = state;
  refresh();
  byId("filters").scrollIntoView();
}

const states = Object.entries(STATES).filter(([state]) => data.comparison || !["worse", "better"].includes(state));
byId("metric").append(new Option("All metrics", ""), ...data.metrics.map(({ name }) => new Option(name, name)));
byId("state").append(new Option("All outcomes", ""), ...states.map(([state, text]) => new Option(text, state)));
for (const id of ["search", "metric", "state"]) byId(id).oninput = refresh;
byId("more").onclick = showMore;
summary();
labelsChanged();
refresh();
