// The list of rows, and its filters.
const PAGE = 50;
const CONTROLS = ["search", "metric", "state", "tag", "labelled"];
const LABEL_FILTERS = {
  any: ["Labelled", (row) => labelsOf(row).length > 0 || row.labels?.length > 0],
  none: ["Not labelled", (row) => !LABEL_FILTERS.any[1](row)],
  disagreed: ["You disagreed", (row) => labelsOf(row).some((label) => !label.agrees)],
  lacking: ["Needs a value", (row) => labelsOf(row).some(lacksValue)],
};

const index = data.index ?? { facets: [], listed: [], leftOut: [] };
data.rows.forEach((row, at) => Object.assign(row, { results: [], changes: {}, states: [], ...row, facets: index.listed[at] ?? [] }));

function having(facets) {
  const numbers = facets.map((facet) => index.facets.indexOf(facet));
  return (own) => numbers.every((number) => own.includes(number));
}
const leftOutWith = (has) => index.leftOut.reduce((sum, [own, n]) => sum + (has(own) ? n : 0), 0);
function rowsWith(facets) {
  const has = having(facets);
  return index.listed.filter(has).length + leftOutWith(has);
}

// Search

const folded = (text) => text.normalize("NFC").toLowerCase().replace(/\s+/g, " ");

// A number is found only whole, so that 17 is not found in 170.
function pattern(term) {
  const source = term.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  return new RegExp(`${/^\d/.test(term) ? "(?<!\\d)" : ""}${source}${/\d$/.test(term) ? "(?!\\d)" : ""}`);
}

function searched(row) {
  return row.searched ??= folded([
    row.inputs, row.outputs, row.baseline?.outputs, row.expectations, row.predictError, row.noAnswer,
    ...Object.entries(row.tags).map((pair) => pair.join(": ")), ...row.results.map((result) => result.text),
    ...(row.calls?.items ?? []).flatMap((call) => [call.name, call.error]),
  ].join(" · "));
}

// The rows that have every term. First the one with that number, then those with the terms side by side.
function search(rows, query) {
  const terms = [...folded(query).matchAll(/["“”]([^"“”]*)["“”]?|[^\s"“”]+/g)].map(([whole, quoted]) => (quoted ?? whole).trim()).filter(Boolean);
  if (!terms.length) return rows;
  const phrase = pattern(terms.join(" "));
  const tests = terms.map((term) => {
    const [inText, id] = [pattern(term), term.replace(/^tr-/, "")];
    return (row) => term === `#${row.number}` || (id.length >= 8 && row.traceId.startsWith(id)) || inText.test(searched(row));
  });
  const rank = (row) => (terms.includes(`#${row.number}`) ? 0 : phrase.test(folded(row.inputs ?? "")) ? 1 : phrase.test(searched(row)) ? 2 : 3);
  return rows.filter((row) => tests.every((test) => test(row))).map((row) => [rank(row), row]).sort(([a], [b]) => a - b).map(([, row]) => row);
}

// The list

let found = [];
function showMore() {
  const at = byId("rows").children.length;
  byId("rows").append(...found.slice(at, at + PAGE).map((row, offset) => rowCard(row, at + offset === 0)));
  byId("more").hidden = at + PAGE >= found.length;
  return byId("rows").children[at];
}

function openNext(card) {
  const next = card.nextElementSibling ?? showMore();
  card.open = false;
  if (!next) return byId("download").focus();
  next.open = true;
  next.fill();
  next.scrollIntoView();
  next.firstChild.focus();
}

const chosen = () => Object.fromEntries(CONTROLS.map((id) => [id, byId(id).value]));

function refresh() {
  const { search: query, metric, state, tag, labelled } = chosen();
  const has = having([(metric || state) && `${state} ${metric}`, tag && `tag ${tag}`].filter(Boolean));
  found = search(data.rows.filter((row) => has(row.facets) && (!labelled || LABEL_FILTERS[labelled][1](row))), query);
  const leftOut = labelled ? 0 : leftOutWith(has);
  byId("count").textContent = `${count(found.length)} of ${count(data.total ?? data.rows.length)}`;
  byId("notice").textContent = leftOut
    ? `${count(leftOut)} more rows ${query.trim() ? "are left out of this page, and were not searched" : "match, but are left out of this page"}. search_traces(run_id="${data.runId.slice(0, 8)}") gives all.`
    : found.length ? "" : "No row matches.";
  byId("rows").replaceChildren();
  showMore();
}

function setControls(wanted) {
  for (const id of CONTROLS) byId(id).value = wanted[id] ?? "";
  refresh();
}

// From a link: the list comes into view, and the focus goes with it.
function filter(wanted) {
  setControls(wanted);
  history.replaceState(chosen(), "");
  byId("top").scrollIntoView();
  (byId("rows").querySelector("summary") ?? byId("search")).focus({ preventScroll: true });
}

function options(id, all, choices) {
  byId(id).append(new Option(all, ""), ...choices.map(([value, text]) => new Option(text ?? value, value)));
  byId(id).hidden = !choices.length;
}

options("metric", "All metrics", (data.metrics ?? []).map(({ name }) => [name]));
options("state", "All outcomes", Object.entries(STATES).filter(([state]) => index.facets.some((facet) => facet.startsWith(`${state} `))));
options("tag", "All tags", (data.tags ?? []).map(({ name }) => [name]).sort());
options("labelled", "Labelled or not", Object.entries(LABEL_FILTERS).slice(0, data.review ? 2 : undefined).map(([key, [text]]) => [key, text]));
byId("filters").onsubmit = (event) => event.preventDefault();
byId("filters").oninput = () => {
  const isScrolledPast = byId("top").getBoundingClientRect().top < 0;
  refresh();
  if (isScrolledPast) byId("top").scrollIntoView();
  history.replaceState(chosen(), "");
};
byId("more").onclick = () => showMore().firstChild.focus();
byId("download").onclick = download;
// Another tab may have changed the labels, also while this page was in the history.
for (const event of ["storage", "pageshow"]) {
  addEventListener(event, () => {
    readLabels();
    labelsChanged();
  });
}
if (data.review) reviewIntroduction();
else summary();
readLabels();
labelsChanged();
setControls(history.state ?? {});
