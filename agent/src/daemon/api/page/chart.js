// Delay over time, by cause. Each bar is a link to its own period.

import { duration } from "./flame_graph.js";
import { changed, dateAndTime, element, legend, rfc3339, stacked } from "./parts.js";

const TICK_SECONDS = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400];
const DRAG_PIXELS = 6;

const sum = (values) => values.reduce((total, value) => total + value, 0);
// Nanoseconds of delay for each second that the agent accounted for.
const rates = (bar) => bar.delays_ns.map((delay) => 1e9 * delay / (bar.period.covered_ns || 1));
// A millisecond inside, so that the neighbouring bars are not counted too.
const urlOf = (start, end) => changed({ since: rfc3339(start + 1e6), until: rfc3339(end - 1e6) });

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((digit) => digit * power >= value * 0.999);
}

function timeAxis(start, end, place) {
  const least = (end - start) / 1e9 / Math.max(2, Math.min(9, innerWidth / 130));
  const step = 1e9 * (TICK_SECONDS.find((seconds) => seconds >= least) ?? 86400 * Math.ceil(least / 86400));
  const [from, to] = step < 60e9 ? [11, 19] : step < 21600e9 ? [11, 16] : step < 86400e9 ? [5, 16] : [0, 10];
  const labels = [];
  for (let index = Math.ceil(start / step); index * step < end; index++) {
    // Times this large are not exact, and must not round down to the second before.
    const text = dateAndTime(index * step + 1e6).slice(from, to);
    labels.push(element("span", { className: "axis time", style: { left: place(index * step) } }, text));
  }
  return labels;
}

function levelAxis(top) {
  return [1, 0.5].map((part) => element("div", { className: "axis level", style: { bottom: `${100 * part}%` } },
    element("span", {}, duration(top * part).replace(/\.0+ /, " "))));
}

function allowDragging(plot, start, end) {
  plot.onpointerdown = (down) => {
    if (down.button !== 0 || down.pointerType === "touch") return;
    const { left, width } = plot.getBoundingClientRect();
    const brush = plot.appendChild(element("div", { className: "brush" }));
    const ends = (event) => [down, event].map((it) => Math.min(1, Math.max(0, (it.clientX - left) / width))).sort((a, b) => a - b);
    document.onpointermove = (move) => {
      const [from, to] = ends(move);
      Object.assign(brush.style, { left: `${100 * from}%`, width: `${100 * (to - from)}%` });
    };
    document.onpointerup = (up) => {
      document.onpointermove = document.onpointerup = null;
      brush.remove();
      if (Math.abs(up.clientX - down.clientX) < DRAG_PIXELS) return;
      // A drag within one wide bar is no click on it.
      plot.addEventListener("click", (click) => click.preventDefault(), { once: true });
      location.assign(urlOf(...ends(up).map((part) => start + part * (end - start))));
    };
  };
}

// The whole chart is one stop for the Tab key.
function allowArrowKeys(plot, links) {
  links.at(-1).tabIndex = 0;
  plot.onkeydown = (event) => {
    const index = links.indexOf(event.target);
    const next = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: links.length - 1 }[event.key];
    if (next === undefined || event.altKey) return;
    event.preventDefault();
    links[next]?.focus();
  };
  plot.addEventListener("focusin", (event) => links.forEach((it) => { it.tabIndex = it === event.target ? 0 : -1; }));
}

export function chart({ bars, causes, since_ns, until_ns }) {
  // The history has steps, so it may reach past the period that was asked about.
  const start = Math.min(since_ns, ...bars.map((bar) => bar.period.start_ns));
  const end = Math.max(until_ns, ...bars.map((bar) => bar.period.end_ns));
  const place = (time) => `${100 * (time - start) / (end - start)}%`;
  const top = roundUp(Math.max(1e4, ...bars.map((bar) => sum(rates(bar)))));
  const hasGaps = sum(bars.map((bar) => bar.period.end_ns - bar.period.start_ns)) < 0.99 * (end - start);
  const help = `Choose a bar, or drag, to zoom in.${hasGaps ? " Nothing is known of the hatched time." : ""}`;
  const readout = element("p", { className: "readout muted" }, help);
  const links = bars.map((bar) => {
    const { start_ns, end_ns, covered_ns } = bar.period;
    const text = `${dateAndTime(start_ns)} to ${dateAndTime(end_ns).slice(11)}: waited ${duration(sum(bar.delays_ns))} in ${duration(covered_ns)}`;
    const parts = causes.map(({ name }, index) => bar.delays_ns[index] > 0 && `${name} ${duration(bar.delays_ns[index])}`);
    const [show, hide] = [[text, ...parts].filter(Boolean).join(" · "), help].map((it) => () => { readout.textContent = it; });
    return element("a", {
      href: urlOf(start_ns, end_ns), ariaLabel: text, tabIndex: -1, draggable: false,
      onfocus: show, onmouseenter: show, onblur: hide, onmouseleave: hide,
      style: { left: place(start_ns), width: place(start + end_ns - start_ns) },
    }, stacked(causes, rates(bar), top, "height"));
  });
  const plot = element("div", { className: "plot", role: "group", ariaLabel: "Delay over time" }, links);
  allowDragging(plot, start, end);
  allowArrowKeys(plot, links);
  return [
    legend(causes, causes.map((_, index) => sum(bars.map((bar) => bar.delays_ns[index])))),
    element("div", { className: "chart" }, plot, levelAxis(top), timeAxis(start, end, place)),
    readout,
  ];
}
