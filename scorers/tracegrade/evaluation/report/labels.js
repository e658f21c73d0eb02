// A person's labels. They are kept in the browser too, where it allows that, so that no reload or second tab loses one.
const STORAGE_KEY = `tracegrade-labels-${data.runId}`;
const LABEL_FILE = `labels-${data.runId.slice(0, 8)}.jsonl`;
const ANOTHER = "another";

let labels = new Map();
let isStored = true;
function readLabels() {
  try {
    if (isStored) labels = new Map(JSON.parse(localStorage.getItem(STORAGE_KEY)));
  } catch {}
}

// An entry with `agrees: null` is a label that was taken back. It keeps what was typed.
const givenLabels = () => [...labels.values()].filter((label) => label.agrees !== null);
const lacksValue = (label) => label.value === null;
const labelsOf = (row) => givenLabels().filter((label) => label.trace_id === row.traceId);

function setLabel(key, fields) {
  readLabels();
  labels.set(key, { ...labels.get(key), ...fields });
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify([...labels]));
  } catch {
    isStored = false;
  }
  labelsChanged();
}

// `draw` runs now, and whenever a label changes while `node` is on the page.
function following(node, draw) {
  node.classList.add("follows");
  node.draw = draw;
  draw();
  return node;
}

function labelsChanged() {
  const given = givenLabels().length;
  Object.assign(byId("download"), { disabled: !given, textContent: given ? `Download labels (${given})` : "Download labels" });
  for (const node of document.querySelectorAll(".follows")) node.draw();
}

function show(input, value) {
  if (input !== document.activeElement || !document.hasFocus()) input.value = value ?? "";
}

function reasonInput(key) {
  const input = el("input", { placeholder: "Why? The judge learns from this.", ariaLabel: "Why", oninput: () => setLabel(key, { rationale: input.value }) });
  return following(input, () => show(input, labels.get(key)?.rationale));
}

function opposite(value) {
  if (typeof value === "boolean") return !value;
  return new Map([["yes", "no"], ["no", "yes"], ["pass", "fail"], ["fail", "pass"]]).get(String(value).toLowerCase()) ?? null;
}

// The judge's own values to choose from. Where it does not list them, those of this run, and a way to give another.
function valueInputs(key, result, choices, isClosed) {
  const set = (value) => setLabel(key, { value, corrected: value });
  const isNumber = typeof result.value === "number";
  const typed = el("input", {
    type: isNumber ? "number" : "text", step: "any", placeholder: "The right value", ariaLabel: choices.length ? "Another value" : "The right value",
    oninput: () => set(typed.value.trim() === "" ? null : isNumber ? typed.valueAsNumber : typed.value.trim()),
  });
  const list = el("select", {
    ariaLabel: "The right value", hidden: !choices.length,
    onchange() {
      set(choices[list.selectedIndex - 1] ?? null);
      if (list.selectedOptions[0].className === ANOTHER) typed.focus();
    },
  }, new Option("The right value…", ""), choices.map((choice) => new Option(shown(choice))), !isClosed && el("option", ANOTHER, "Another value…"));
  return following(el("span", "", list, typed), () => {
    const value = labels.get(key)?.corrected ?? null;
    if (value !== null && typed !== document.activeElement) list.selectedIndex = choices.indexOf(value) + 1 || list.length - 1;
    typed.hidden = choices.length > 0 && list.selectedOptions[0].className !== ANOTHER;
    show(typed, typed.hidden ? "" : value);
  });
}

function vote(row, result) {
  const key = [row.traceId, result.name, result.spanId].filter(Boolean).join(" ");
  const metric = data.metrics.find((each) => each.name === result.name);
  const choices = (metric?.choices ?? []).filter((choice) => choice !== result.value);
  const only = metric?.isClosed ? (choices.length === 1 ? choices[0] : null) : opposite(result.value);
  const lacking = el("span", "error toned", "Give the right value, or this label cannot be saved.");
  const note = el("div", "note", only === null && valueInputs(key, result, choices, metric?.isClosed), reasonInput(key), lacking);
  const buttons = [true, false].map((agrees) => el("button", {
    className: agrees ? "passed" : "failed",
    onclick() {
      const old = labels.get(key);
      const value = agrees ? result.value : only ?? old?.corrected ?? null;
      setLabel(key, { trace_id: row.traceId, name: result.name, span_id: result.spanId ?? undefined, value, agrees: old?.agrees === agrees ? null : agrees });
      if (!note.hidden) note.querySelector(":is(select, input):not([hidden])").focus();
    },
  }, agrees ? "Agree" : "Disagree"));
  return [el("div", "vote", buttons), following(note, () => {
    const label = labels.get(key);
    buttons.forEach((button, at) => button.setAttribute("aria-pressed", label?.agrees === (at === 0)));
    note.hidden = label?.agrees !== false;
    lacking.hidden = note.hidden || !lacksValue(label);
  })];
}

// In a review the person answers first. `verdict` makes what they may see after that.
function blindVote(row, verdict) {
  const { label: name, answers } = data.review;
  const key = `${row.traceId} ${name}`;
  const buttons = answers.map(([value, passes]) => el("button", {
    className: passes ? "passed" : "failed",
    onclick() {
      readLabels();
      setLabel(key, { trace_id: row.traceId, name, value, first: labels.get(key)?.first ?? value, agrees: false });
    },
  }, passes ? "Pass" : "Fail", !["pass", "fail"].includes(value) && `: ${shown(value)}`));
  const next = el("button", { onclick: (event) => openNext(event.target.closest(".row")) }, "Next");
  const revealed = el("div", "");
  return following(el("div", "blind", el("div", "answers", el("b", "", `Your answer for ${data.scorer}`), el("span", "answers", buttons)), revealed), () => {
    const label = labels.get(key);
    buttons.forEach((button, at) => button.setAttribute("aria-pressed", label?.value === answers[at][0]));
    if (label && !revealed.children.length) revealed.append(el("div", "note", reasonInput(key), next), el("h3", "", "The verdict"), ...verdict());
  });
}

function download() {
  readLabels();
  if (givenLabels().some(lacksValue)) {
    filter({ labelled: "lacking" });
    byId("rows").querySelector(".note:has(> .error:not([hidden])) :is(select, input):not([hidden])")?.focus();
    return;
  }
  const lines = givenLabels().map(({ trace_id, name, span_id, value, rationale, agrees, first }) => {
    const metadata = first === undefined || first === value ? undefined : { first_value: JSON.stringify(first) };
    return `${JSON.stringify({ trace_id, name, span_id, value, rationale: (!agrees && rationale) || undefined, metadata })}\n`;
  });
  el("a", { href: URL.createObjectURL(new Blob(lines, { type: "application/x-ndjson" })), download: LABEL_FILE }).click();
}
