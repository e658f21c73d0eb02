// One row of the list: its line, and its body once it is opened.
const MOST_CHIPS = 3;
const RESULT_ORDER = ["failed", "error", "neutral", "passed", "skipped"];

const valueOf = (result) => (["error", "skipped"].includes(result.state) ? result.state : shown(result.value));
const isGiven = (value) => value !== null && value !== undefined;
const titled = (title, content) => isGiven(content) && el("div", "", el("h3", "", title), el("div", "text", content));
const unsealed = (row) => JSON.parse(new TextDecoder().decode(Uint8Array.from(atob(row.sealed), (char) => char.charCodeAt(0))));

function resultLine(row, result) {
  const before = row.baseline?.results.filter((old) => old.name === result.name) ?? [];
  const was = before.length === 1 && !result.place && valueOf(before[0]) !== valueOf(result) && before[0];
  const loaded = (row.labels ?? []).filter(([name]) => name === result.name);
  return el("div", "result",
    el("div", "", el("b", "", result.name), result.span && el("small", "muted", `on ${result.span}`)),
    el("div", "", chip(result.state, valueOf(result))),
    el("div", "", result.text, was && el("div", "muted", `Baseline: ${valueOf(was)}${was.text ? `. ${was.text}` : ""}`),
      loaded.map(([, value, who]) => el("div", "muted", `Labelled ${value} by ${who}`))),
    result.takesLabel && !data.review && vote(row, result));
}

// A fold of documents, tool calls, turns or spans, which is filled when it is opened.
function steps(title, list, body, { open = false, failed = 0 } = {}) {
  if (!list?.count) return null;
  const leftOut = list.count - list.items.length;
  const fold = el("details", "steps", el("summary", "muted", `${title} (${count(list.count)}) `, failed > 0 && chip("error", `${count(failed)} failed`)));
  return lazily(fold, open, () => el("div", "", list.items.map((item) => el("div", "step", body(item))),
    leftOut > 0 && el("p", "muted", `${count(leftOut)} more are left out. Failed ones are kept first.`)));
}

function lazily(fold, open, content) {
  fold.fill = () => fold.open && fold.children.length === 1 && fold.append(content());
  Object.assign(fold, { ontoggle: fold.fill, open });
  fold.fill();
  return fold;
}

function earlierTurns(row) {
  const turns = row.session ? data.sessions[row.session] : [];
  const earlier = turns.slice(0, Math.max(0, turns.findIndex(([number]) => number === row.number)));
  return steps("Earlier rows of this session", { count: earlier.length, items: earlier },
    ([number, inputs, outputs]) => el("div", "texts", titled(`Inputs of #${number}`, inputs), titled("Outputs", outputs)));
}

function evidence(row, about) {
  const open = Boolean(data.review);
  const failedCalls = row.calls?.items.filter((call) => call.error).length;
  return [
    steps("System message and earlier turns", row.history, (turn) => titled(turn.role, turn.text), { open }),
    earlierTurns(row),
    steps("Retrieved documents", row.documents,
      (found) => [el("h3", "", `Document ${found.number}`),
        about.filter((result) => result.place === found.place).map((result) => resultLine(row, result)), el("div", "text", found.text)],
      { open: open || about.length > 0 }),
    steps("Tool calls", row.calls, (call) => [el("h3", "", `${call.number}. ${call.name} `, call.error && chip("error", "raised")),
      el("div", "texts", titled("Arguments", call.arguments), titled("Result", call.result), titled("Error", call.error))],
    { open, failed: failedCalls }),
    row.tools && lazily(el("details", "steps", el("summary", "muted", "Available tools")), false, () => el("div", "text", row.tools)),
    steps("Spans", row.spans, (span) => titled([`Span ${span.number} `, span.failed && chip("error", "failed")], span.text),
      { failed: row.spans?.items.filter((span) => span.failed).length }),
  ];
}

function rowBody(row) {
  const rank = (result) => (row.changes[result.name] === "worse" ? -1 : RESULT_ORDER.indexOf(result.state));
  const places = new Set(row.documents?.items.map((found) => found.place));
  const about = row.results.filter((result) => places.has(result.place));
  const results = row.results.filter((result) => !places.has(result.place)).sort((a, b) => rank(a) - rank(b));
  return el("div", "body",
    el("div", "texts", titled("Inputs", row.inputs), titled("Baseline's outputs", row.baseline?.outputs),
      titled(row.baseline ? "Candidate's outputs" : "Outputs", row.outputs), titled("Expectations", row.expectations),
      titled("predict_fn raised", row.predictError), titled("No answer", row.noAnswer)),
    results.length > 0 && el("div", "", results.map((result) => resultLine(row, result))),
    evidence(row, about),
    data.review && blindVote(row, () => unsealed(row).map((result) => resultLine(row, result))),
    el("div", "muted", [`trace ${row.traceId}`, ...Object.entries(row.tags).map((pair) => pair.join(": "))].join(" · ")));
}

function outcomeChips(row) {
  const notable = new Map(Object.entries(row.changes).filter(([, way]) => way !== "changed").map(([name, way]) => [name, chip(way, `${name} ${way}`)]));
  for (const result of row.results) {
    if (["failed", "error"].includes(result.state) && !notable.has(result.name)) {
      notable.set(result.name, chip(result.state, `${result.name}: ${valueOf(result)}`));
    }
  }
  const isGood = (node) => node.classList.contains("better");
  const chips = [...notable.values()].sort((a, b) => isGood(a) - isGood(b));
  if (isGiven(row.predictError ?? row.noAnswer)) chips.unshift(chip("error", isGiven(row.predictError) ? "crashed" : "no answer"));
  if (chips.length > MOST_CHIPS + 1) chips.splice(MOST_CHIPS, Infinity, chip("plain", `+${chips.length - MOST_CHIPS}`));
  return chips.length ? chips : chip(row.states[0], STATES[row.states[0]]);
}

function labelChip(row) {
  const holder = el("span", "yours");
  return following(holder, () => {
    const own = labelsOf(row);
    holder.replaceChildren(own.some(lacksValue) ? chip("error", "needs a value") : own.length || row.labels?.length ? chip("neutral", "labelled") : "");
  });
}

function rowCard(row, open) {
  const card = el("details", `row ${row.states[0] ?? "plain"}`, el("summary", "", el("span", "muted", `#${row.number}`),
    el("span", "preview", (row.inputs ?? row.traceId).slice(0, 300).replace(/\n+/g, " · ")), labelChip(row), !data.review && outcomeChips(row)));
  return lazily(card, open, () => rowBody(row));
}
