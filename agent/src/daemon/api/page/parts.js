// What the views are made of. Names are only ever added as text nodes.

import { duration } from "./flame_graph.js";

// In the order of the causes. Neighbours differ in lightness as well as in hue.
const COLOURS = ["#3d7fd1", "#e2702d", "#2a9d7c", "#b04a9e", "#e3bb3c", "#62c1e0", "#a33b34", "#7d6bd0"];
const UNKNOWN_COLOUR = "#9aa3ad";
export const SELECTORS = ["pod", "cgroup", "unit", "comm", "blocker"];

// The view that the URL asks for. An empty value counts as absent, which spares a link's template the choice.
export const view = new URLSearchParams([...new URLSearchParams(location.search)].filter(([, value]) => value));

export function element(tag, { style, ...properties }, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  Object.assign(made.style, style);
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

export const muted = (...children) => element("span", { className: "muted" }, ...children);
export const row = (...children) => element("div", { className: "row" }, ...children);
export const link = (href, ...children) => element("a", { href }, ...children);
export const sentence = (text) => text[0].toUpperCase() + text.slice(1) + (/[.?]$/.test(text) ? "" : ".");
export const warning = (text) => element("p", { className: "warning", role: "alert" }, sentence(text));
export const notes = (lines) => lines.length > 0 && element("p", { className: "notes" }, lines.map(sentence).join("\n"));
export const plural = (count, thing) => `${count} ${thing}${count === 1 ? "" : "s"}`;

export function percent(part, whole) {
  return part > 0 && part < whole / 200 ? "<1%" : `${(100 * part / (whole || 1)).toFixed(0)}%`;
}

export const rfc3339 = (time) => new Date(time / 1e6).toISOString().replace(".000", "");
export const dateAndTime = (time) => rfc3339(time).slice(0, 19).replace("T", " ");

// Those parameters of this view, with `changes`. A change to null removes one.
export function parameters(names, changes = {}) {
  const kept = [...view].filter(([name]) => names.includes(name) && !(name in changes));
  return new URLSearchParams([...kept, ...Object.entries(changes).filter(([, value]) => value)]);
}

// The URL of this view with `changes`.
export const changed = (changes) => `?${parameters([...SELECTORS, "since", "until"], changes)}`;
// The URL of another selection in the same period.
export const selected = (changes) => `?${parameters(["since", "until"], changes)}`;

export function section(id, title, aside, ...children) {
  const head = element("div", { className: "row spread" }, element("h2", {}, title), aside);
  return element("section", { id }, head, ...children);
}

// `columns` maps each title to its class.
export function table(columns, rows) {
  const [titles, classes] = [Object.keys(columns), Object.values(columns)];
  const line = (tag, cells) => element("tr", {}, cells.map((cell, index) => element(tag, { className: classes[index] }, cell)));
  const parts = [element("thead", {}, line("th", titles)), element("tbody", {}, rows.map((cells) => line("td", cells)))];
  return element("div", { className: "scrolls" }, element("table", {}, parts));
}

// The agent lists the causes, with `unknown` last.
export function colourOf(causes, name) {
  return COLOURS[causes.slice(0, -1).findIndex((cause) => cause.name === name)] ?? UNKNOWN_COLOUR;
}

export function causeLabel(causes, name) {
  const swatch = element("span", { className: "swatch", style: { background: colourOf(causes, name) } });
  const meaning = causes.find((cause) => cause.name === name)?.meaning;
  return element("span", { title: meaning ? `Waited ${meaning}` : "" }, swatch, name);
}

// A part for each of the `delays`, which are in the order of the causes. `size` is width or height.
export function stacked(causes, delays, whole, size) {
  return delays.map((delay, index) => delay > 0 && element("span", {
    style: { [size]: `${100 * delay / whole}%`, background: colourOf(causes, causes[index].name) },
  }));
}

export function shareBar(causes, delays, whole) {
  return element("span", { className: "share" }, stacked(causes, delays, whole, "width"));
}

// The causes that have any delay, largest first.
export function legend(causes, delays) {
  const known = causes.map((cause, index) => ({ ...cause, delay: delays[index] })).filter((it) => it.delay > 0);
  const notable = Math.max(...delays) / 10;
  return row(known.sort((a, b) => b.delay - a.delay).map(({ name, delay, meaning }) =>
    element("span", {}, causeLabel(causes, name), muted(` ${duration(delay)}`, delay >= notable && ` ${meaning}`))));
}

export function showTitle(host, title) {
  document.getElementById("host").textContent = host ?? "";
  document.title = [title, host, "runlag"].filter(Boolean).join(" · ");
}
