const TONES = { worse: "worse", undecided: "undecided", "not worse": "passed" };
const ROWS_SHOWN = 8;
const scorers = Object.entries(data.scorers);

function percent(share) {
  if (share === null) return "–";
  const nearest = Math.min(share, 1 - share);
  return `${(100 * share).toFixed(nearest === 0 || nearest >= 0.001 ? 1 : nearest > 0.0001 ? 2 : 4)}%`;
}
const whole = (share) => `${Math.round(100 * share)}%`;
const between = (figures) => figures.interval?.map(percent).join(" to ") ?? "–";
const outOf = (figures) => `${count(figures.failed)} of ${count(figures.passed + figures.failed)} failed`;
const brief = (value) => Number(value.toPrecision(4)).toLocaleString("en", { maximumSignificantDigits: 4 });
const whereText = (where) => Object.entries(where).map((pair) => pair.join("=")).join(", ");
const moment = (time) => new Date(time * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
const heading = (text, hint) => el("h3", "", text, hint && el("span", "muted", hint));
const tile = (tone, figure, text) => el("div", `tile ${tone}`, el("b", "", figure), text);
const traceLink = (id) => (data.jaeger
  ? el("a", { className: "id", href: `${data.jaeger}/trace/${id}`, target: "_blank", rel: "noreferrer", title: id }, id.slice(0, 12))
  : el("span", "id", id));

// Charts

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter(Boolean));
  return node;
}

// A chart is drawn at the width that it has, so that its text keeps its size.
function plot(height, label, draw) {
  const holder = el("div", { className: "plot", style: `height: ${height}px` });
  new ResizeObserver(() => {
    const width = Math.max(200, holder.clientWidth);
    holder.replaceChildren(svg("svg", { width, height, role: "img", "aria-label": label }, draw(width)));
  }).observe(holder);
  return holder;
}

function ticks(low, high) {
  const rough = (high - low || Math.abs(high) || 1) / 4;
  const step = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(rough))).find((each) => each >= rough);
  const first = Math.floor(low / step + 1e-9);
  return Array.from({ length: Math.max(2, Math.ceil(high / step - 1e-9) - first + 1) }, (_, at) => (first + at) * step);
}

// Each series has a tone, a name, the length of its periods, and points with a time, a value, a text and perhaps an interval.
function timeChart(series, versions, isShare) {
  const step = data.period_seconds;
  const start = Math.floor(data.first / step) * step;
  const periods = Math.floor((data.last - start) / step) + 1;
  const values = series.flatMap((each) => each.points.map((point) => point.value));
  const lows = series[0].points.map((point) => point.interval?.[0] ?? point.value).sort((a, b) => a - b);
  const marks = ticks(Math.min(...values, lows[lows.length >> 2]), isShare ? 1 : Math.max(...values));
  const [left, top, bottom] = [52, 14, 186];
  const y = (value) => Math.min(bottom, bottom - ((value - marks[0]) / (marks.at(-1) - marks[0])) * (bottom - top));
  const day = { month: "short", day: "numeric" };
  const format = step >= 86400 ? day : { ...(periods * step > 86400 && day), hour: "2-digit", minute: "2-digit", ...(step < 60 && { second: "2-digit" }) };
  const when = (time) => new Date(time * 1000).toLocaleString([], format);

  return plot(208, `${series[0].name} over time`, (width) => {
    const slot = (width - left) / periods;
    const edge = (time) => left + ((time - start) / step) * slot;
    const times = Array.from({ length: periods }, (_, at) => start + at * step);
    const curves = series.map(({ tone, seconds, points }, place) => {
      const x = (time) => (edge(time) + Math.min(width, edge(time + seconds))) / 2;
      const path = (run, pick) => run.map((point) => `${x(point.time)},${y(pick(point))}`).join(" ");
      const runs = [];  // a period with no verdict is a gap
      points.forEach((point, at) => (point.time - points[at - 1]?.time === seconds ? runs.at(-1).push(point) : runs.push([point])));
      return svg("g", { class: tone }, runs.map((run) => [
        place === 0 && isShare && svg("polygon", { class: "band", points: `${path(run, (p) => p.interval[1])} ${path([...run].reverse(), (p) => p.interval[0])}` }),
        svg("polyline", { class: "line", points: path(run, (point) => point.value) }),
        run.map((point) => svg("circle", { cx: x(point.time), cy: y(point.value), r: 2.5 })),
      ]));
    });
    return [
      marks.map((value) => [
        svg("line", { class: "grid", x1: left, x2: width, y1: y(value), y2: y(value) }),
        svg("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, isShare ? `${brief(100 * value)}%` : brief(value)),
      ]),
      times.filter((time, at) => at % Math.ceil(130 / slot) === 0 && edge(time) < width - 90)
        .map((time) => svg("text", { x: edge(time), y: bottom + 17 }, when(time))),
      versions.slice(1).map(({ time }) => [
        svg("line", { class: "change", x1: edge(time), x2: edge(time), y1: 0, y2: bottom }),
        svg("text", { x: edge(time) - 4, y: 9, "text-anchor": "end" }, "scorer changed"),
      ]),
      curves.reverse(),
      times.map((time) => {
        const lines = series.flatMap(({ name, seconds, points }) => points
          .filter((point) => point.time <= time && time < point.time + seconds).map((point) => `${name}: ${point.text}`));
        return svg("rect", { class: "hover", x: edge(time), y: top, width: slot, height: bottom - top }, svg("title", {}, [when(time), ...lines].join("\n")));
      }),
    ];
  });
}

function overTime(scorer) {
  const rates = (periods) => periods.filter((each) => each.pass_rate !== null)
    .map((each) => ({ ...each, value: each.pass_rate, text: `${percent(each.pass_rate)} (${between(each)}), ${outOf(each)}` }));
  const means = scorer.over_time.filter((each) => each.mean !== null).map(({ time, mean }) => ({ time, value: mean, text: brief(mean) }));
  const isShare = scorer.pass_rate !== null;
  const series = [
    { tone: "neutral", name: isShare ? "Pass rate" : "Mean", seconds: data.period_seconds, points: isShare ? rates(scorer.over_time) : means },
    ...scorer.slices.slice(0, 1).map((slice) => ({ tone: "failed", name: whereText(slice.where), seconds: slice.period_seconds, points: rates(slice.over_time) })),
  ];
  if (series[0].points.length < 2) return null;
  const legend = series.map(({ tone, name }, at) => el("span", tone, el("i", ""), at === 0 && isShare ? `${name}, with its 95% interval` : name));
  return [el("div", "legend", legend), timeChart(series, scorer.versions, isShare)];
}

function histogram({ bars, mean, median, p5, p95 }) {
  const tallest = Math.max(...bars.map((bar) => bar.share));
  const chart = plot(120, "Distribution", (width) => {
    const slot = Math.min(72, width / bars.length);
    return bars.map((bar, at) => {
      const [x, height] = [at * slot, (100 * bar.share) / tallest];
      const isGrade = bar.low === bar.high;
      const part = (tone, size) => svg("rect", { class: `bar ${tone}`, x, y: 102 - size, width: slot - 2, height: size });
      const text = `${isGrade ? brief(bar.low) : `${brief(bar.low)} to ${brief(bar.high)}`}: ${percent(bar.share)}, ${count(bar.count)} results`;
      return svg("g", {}, svg("title", {}, text), part("neutral", height), bar.failed && part("failed", (height * bar.failed) / bar.count),
        (isGrade || at % Math.ceil(60 / slot) === 0) && svg("text", { x: x + (isGrade ? slot / 2 : 0), y: 117, "text-anchor": isGrade ? "middle" : "start" }, brief(bar.low)));
    });
  });
  return [heading("Values", `mean ${brief(mean)} · median ${brief(median)} · 90% from ${brief(p5)} to ${brief(p95)}`), chart];
}

const at = (share) => `left: ${100 * share}%`;
const shareBar = (tone, share) => el("div", `gauge ${tone}`, mark("track", ""), mark("share", `width: ${100 * share}%`));
// A rate and its interval on a scale that ends at 100%, beside the rate to compare it with.
function gauge(tone, figures, usual, low) {
  if (!figures.interval) return el("div", "");
  const [from, to, point, tick] = [...figures.interval, figures.pass_rate, usual].map((share) => (share - low) / (1 - low));
  return el("div", { className: `gauge ${tone}`, title: `${between(figures)}, against ${percent(usual)}` },
    mark("track", ""), mark("usual", at(tick)), mark("", `${at(from)}; width: ${100 * (to - from)}%`), mark("point", at(point)));
}
const scaleOf = (rows) => Math.min(0.9, ...rows.map((row) => Math.floor(10 * (row.interval?.[0] ?? 1)) / 10));

// A scorer's findings

const figure = (main, detail) => el("div", "number", el("b", "", main), el("small", "", detail));
const finding = (place, cells, inside) => el("details", "finding", el("summary", "", el("span", "", place + 1), cells), inside);
const line = (...cells) => el("div", "finding", el("span", ""), cells);
const folded = (rows) => [rows.slice(0, ROWS_SHOWN), rows.length > ROWS_SHOWN
  && el("details", "", el("summary", "muted", `${count(rows.length - ROWS_SHOWN)} more`), rows.slice(ROWS_SHOWN))];

function categories(shares) {
  return [heading("Categories"), folded(shares.map((each) => line(
    el("div", "", each.value), shareBar(each.failed === each.count ? "failed" : "neutral", each.share), figure(percent(each.share), count(each.count)))))];
}

function byKey(scorer, key, groups) {
  const low = scaleOf(groups);
  return groups.length > 0 && [heading(`By ${key}`, "lowest first"), folded(groups.map((each) => line(
    el("div", each.value === null ? "muted" : "", each.value ?? "(none)", each.interval && each.mean !== null && el("small", "", `mean ${brief(each.mean)}`)),
    gauge("neutral", each, scorer.pass_rate, low),
    each.interval ? figure(percent(each.pass_rate), outOf(each)) : figure(brief(each.mean), "mean"))))];
}

function slices(found) {
  if (!found.length) return el("p", "muted", "No slice fails more than chance would explain.");
  const low = scaleOf(found);
  return [heading("Where failures gather", `pass rates from ${whole(low)} to 100%; the tick is that of all other traces`), found.map((slice, place) => {
    const facts = [`${whole(slice.share_of_failures)} of failures, in ${percent(slice.share_of_traces)} of traces`,
      slice.cause && `${whole(slice.cause.share)} have cause ${slice.cause.number}`, whereText(slice.also) && `goes with ${whereText(slice.also)}`];
    return finding(place, [
      el("div", "", Object.entries(slice.where).map(([key, value]) => el("span", "term", el("span", "", `${key}=`), el("b", "", value))),
        el("small", "", facts.filter(Boolean).join(" · "))),
      gauge("failed", slice, slice.rest_pass_rate, low), figure(`${percent(slice.pass_rate)} pass`, outOf(slice)),
    ], el("div", "ids", slice.trace_ids.map(traceLink)));
  })];
}

function causes(scorer) {
  const rows = scorer.causes.map((cause, place) => finding(place, [
    el("div", "", cause.summary, el("small", "", cause.keywords.join(" · "))), shareBar("failed", cause.share),
    figure(count(cause.count), `${whole(cause.share)} of failures`),
  ], el("div", "examples", cause.trace_ids.map((id, n) => [traceLink(id), el("span", "", cause.rationales[n])]))));
  const others = scorer.causes.reduce((left, cause) => left - cause.count, scorer.failed + scorer.targeted.failed - scorer.without_rationale);
  return [
    rows.length > 0 && [heading("Why", "failures grouped by their rationales; open one for examples"), folded(rows)],
    others > 0 && el("p", "muted", `Failures with rarer causes: ${count(others)}`),
    scorer.without_rationale > 0 && el("details", "", el("summary", "muted", `Failures with no rationale kept: ${count(scorer.without_rationale)}`),
      el("div", "ids", "The newest of all failures:", scorer.trace_ids.map(traceLink))),
  ];
}

function agreement(scorer, { label, review, matrix, caught, kappa, agreed, targeted, count: labels }) {
  const cell = (tone, n) => el("td", `number ${tone}`, count(n));
  const theirs = matrix.both_failed + matrix.only_people_failed;
  const hint = review ? "drawn at random; the figures are scaled to all traffic" : targeted ? `of which ${count(targeted)} were targeted` : "";
  return [heading(review ? "Against a review" : `Against people's ${label}`, `${count(labels)} verdicts ${hint}`), el("div", "agreement",
    el("table", "",
      el("tr", "", ["", "People passed", "People failed"].map((text) => el("th", "number", text))),
      el("tr", "", el("th", "", "Judge passed"), cell("passed", matrix.both_passed), cell("failed", matrix.only_people_failed)),
      el("tr", "", el("th", "", "Judge failed"), cell("failed", matrix.only_judge_failed), cell("passed", matrix.both_failed))),
    el("div", "tiles",
      review && tile("neutral", percent(scorer.corrected.pass_rate), ["corrected pass rate", el("small", "", between(scorer.corrected))]),
      tile("", caught === null ? "–" : whole(caught), ["of their failures caught", !review && el("small", "", `${count(matrix.both_failed)} of ${count(theirs)}`)]),
      tile("", kappa?.toFixed(2) ?? "–", ["kappa", el("small", "", "0 is chance, 1 is perfect")]),
      tile("plain", whole(agreed), "raw agreement")))];
}

function section([name, scorer], place) {
  const { targeted, review } = scorer;
  const facts = [
    scorer.interval && `${between(scorer)} · ${outOf(scorer)}`,
    !scorer.interval && !scorer.numbers && !scorer.categories.length && "no verdict in the random sample, so no rate",
    targeted.passed + targeted.failed > 0 && `targeted, and in no rate: ${outOf(targeted)}`,
    scorer.skipped && `${count(scorer.skipped)} skipped`,
  ];
  return el("section", { className: "card", id: `scorer-${place}` },
    el("div", "headline", el("h2", "", name), scorer.interval && el("b", "", `${percent(scorer.pass_rate)} pass`),
      el("span", "muted", facts.filter(Boolean).join(" · ")), scorer.errors > 0 && chip("error", `errors: ${count(scorer.errors)}`)),
    overTime(scorer), scorer.numbers && histogram(scorer.numbers), scorer.categories.length > 0 && categories(scorer.categories),
    Object.entries(scorer.by).map(([key, groups]) => byKey(scorer, key, groups)),
    scorer.failed > 0 && slices(scorer.slices), causes(scorer), scorer.agreement.map((each) => agreement(scorer, each)),
    scorer.corrected && review.missing > 0 && el("p", "muted", `${review.missing} drawn traces were gone, so the corrected rate holds for traces like those that were kept.`),
    review && review.labelled < review.drawn && el("p", "muted", `${review.labelled} of ${review.drawn} verdicts drawn for review are labelled.`));
}

function decision({ key, candidate, baseline, verdict, note, scorers: compared }) {
  const title = verdict === "undecided" ? `Too little to tell whether ${key}=${candidate} is worse than ${baseline}` : `${key}=${candidate} is ${verdict} than ${baseline}`;
  const points = (change) => `${change > 0 ? "+" : ""}${(100 * change).toFixed(1)}`;
  const side = (figures) => [percent(figures.pass_rate), el("small", "muted", outOf(figures))];
  const rows = Object.entries(compared).map(([name, each]) => [
    name, [chip(TONES[each.verdict], each.verdict), el("small", "muted", each.note)], side(each.candidate), side(each.baseline),
    each.interval ? [points(each.change), el("small", "muted", each.interval.map(points).join(" to "))] : "–",
  ]);
  return el("section", `card decision ${TONES[verdict]}`, el("h2", "", title), note && el("p", "", note),
    rows.length > 0 && table(["Scorer", "Verdict", candidate, baseline, "Change in points"], rows));
}

function overview([name, scorer], place) {
  const [top] = scorer.categories;
  const [main, detail] = scorer.interval ? [percent(scorer.pass_rate), `pass · ${between(scorer)}`]
    : scorer.numbers ? [brief(scorer.numbers.mean), "mean"] : top ? [whole(top.share), top.value] : ["–", "no rate"];
  return el("a", { className: "tile", href: `#scorer-${place}` }, el("strong", "", name), el("b", "", main), el("small", "", detail),
    scorer.slices.length > 0 && chip("failed", `${whole(scorer.slices[0].pass_rate)} in its top slice`));
}

const title = data.service ?? "All services";
document.title = `${title} · tracegrade`;
byId("head").append(el("div", "",
  el("h1", "", title),
  el("p", "muted", data.traces ? `${count(data.traces)} scored traces · ${moment(data.first)} to ${moment(data.last)}` : "There are no results in this time."),
  el("nav", "tiles", scorers.map(overview)), data.comparison && decision(data.comparison)));
byId("scorers").append(...scorers.map(section));
byId("foot").append("Rates and slices come from the random sample alone, weighted by its rate. Causes use every failure.",
  data.jaeger ? "" : " Give --jaeger URL to make the trace ids links.");
