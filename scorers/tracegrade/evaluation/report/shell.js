"use strict";
// Users' text enters a page only through append(), so it is never read as markup.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

function el(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), typeof properties === "string" ? { className: properties } : properties);
  node.append(...children.flat(Infinity).filter((child) => child !== null && child !== undefined && child !== false));
  return node;
}
const chip = (state, text) => el("span", { className: `chip ${state}`, title: text }, text);
const count = (value) => value.toLocaleString("en");
function number(value, signed) {
  if (value === null || value === undefined) return "–";
  const size = Math.abs(value);
  const text = size === 0 || (size >= 0.01 && size < 100) ? value.toFixed(3) : String(Number(value.toPrecision(size > 1 ? 5 : 2)));
  return signed && value > 0 ? `+${text}` : text;
}
const range = (ends, signed) => (ends ? ends.map((end) => number(end, signed)).join(" to ") : "–");
const shown = (value) => (typeof value === "number" ? String(Number(value.toPrecision(6))) : String(value));

function table(headings, rows) {
  const line = (tag, cells) => el("tr", "", cells.map((content, at) => {
    const cell = el(tag, at > 1 ? "number" : "", content);
    cell.dataset.heading = headings[at]; // a narrow screen shows it in the cell
    return cell;
  }));
  return el("div", "card", el("table", "", line("th", headings), rows.map((cells) => line("td", cells))));
}
const mark = (className, style, title = "") => el("i", { className, style, title });
