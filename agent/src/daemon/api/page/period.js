// The view of a period: who waited, for whom, in which functions, and the incidents.

import { ask } from "./agent.js";
import { chart } from "./chart.js";
import { duration, flameGraph } from "./flame_graph.js";
import {
  SELECTORS, causeLabel, changed, dateAndTime, element, link, muted, notes, parameters, percent, plural,
  rfc3339, row, section, selected, shareBar, showTitle, table, view, warning,
} from "./parts.js";

const DEFAULT_LENGTH = "15m";
const LENGTHS = ["5m", DEFAULT_LENGTH, "1h", "6h", "24h", "7d"];
const FIRST_ROWS = 10;
const WORDS = { pod: "pod ", cgroup: "", unit: "unit ", comm: "tasks named ", blocker: "delayed by " };

const filters = [...view].filter(([name]) => SELECTORS.includes(name));
const place = ({ pod, cgroup }) => pod ? `pod ${pod}` : cgroup;
const zoomUrl = (frames) => `#${new URLSearchParams(frames.map((frame) => ["frame", frame]))}`;

// An alert's link has the cgroup, but the pod's name says more.
function title(blame) {
  const { rows = [], other_rows = 0 } = blame?.victims ?? {};
  const podOf = (cgroup) => !other_rows && rows.every((it) => it.cgroup === cgroup) && rows[0]?.pod;
  const words = filters.map(([name, value]) => name === "cgroup" && podOf(value) ? `pod ${podOf(value)}` : WORDS[name] + value);
  const text = [...new Set(words)].join(", ") || "Who waits on this host";
  return text[0].toUpperCase() + text.slice(1);
}

function heading(blame) {
  const chip = ([name, value]) => {
    const rest = parameters([...SELECTORS, "since", "until"]);
    rest.delete(name, value);
    return element("a", { className: "chip", href: `?${rest}`, ariaLabel: `Remove ${name} ${value}` }, `${name} ${value} ×`);
  };
  return row(element("h1", {}, title(blame)), filters.length > 1 && filters.map(chip), filters.length > 0 && link(selected({}), "Whole host"));
}

function moves({ since_ns, until_ns, now_ns }) {
  const length = until_ns - since_ns;
  const url = (start, end) => end < now_ns
    ? changed({ since: rfc3339(Math.max(0, start)), until: rfc3339(end) })
    : changed({ since: `${Math.ceil((end - start) / 1e9)}s`, until: null });
  return element("nav", { className: "choices", ariaLabel: "Move the period" },
    link(url(since_ns - length, since_ns), "← Earlier"),
    link(url(since_ns - length, until_ns + length), "Zoom out"),
    view.has("until") && link(url(until_ns, until_ns + length), "Later →"));
}

function controls(blame) {
  const current = !view.has("until") && (view.get("since") ?? DEFAULT_LENGTH);
  const lengths = LENGTHS.map((since) =>
    element("a", { href: changed({ since, until: null }), ariaCurrent: since === current ? "true" : null }, since));
  const field = (ariaLabel, placeholder, value, size) => element("input", { ariaLabel, placeholder, value, size, spellcheck: false });
  // The agent reads a time without a zone as its own local time, so these have one.
  const shown = (name, time) => view.get(name)?.startsWith("@") && time ? rfc3339(time) : view.get(name) ?? "";
  const who = field("Pod or cgroup", "NAMESPACE/POD or /CGROUP", "", 26);
  const since = field("Since", `since ${DEFAULT_LENGTH}`, shown("since", blame?.since_ns), 19);
  const until = field("Until", "until now", shown("until", blame?.until_ns), 19);
  const onsubmit = (event) => {
    event.preventDefault();
    const [name, times] = [who.value.trim(), { since: since.value, until: until.value }];
    const kind = name.startsWith("/") ? "cgroup" : name.includes("/") ? "pod" : "unit";
    location.assign(name ? selected({ [kind]: name, ...times }) : changed(times));
  };
  return element("div", { className: "row spread" },
    row(element("nav", { className: "choices", ariaLabel: "The last" }, lengths), blame && moves(blame)),
    element("form", { className: "row", onsubmit }, who, since, until, element("button", {}, "Show")));
}

// The largest rows, with a button for the others that the agent sent. What is not shown is added up.
function ranking(columns, cells, { rows, other_rows, other_ns }, whole) {
  const container = element("div", {});
  const draw = (count) => {
    const hidden = rows.slice(count);
    const rest = hidden.reduce((sum, it) => sum + it.delay_ns, other_ns);
    const label = plural(hidden.length + other_rows, "smaller row");
    const onclick = () => {
      draw(rows.length);
      container.querySelectorAll("tbody tr")[count].querySelector("a")?.focus();
    };
    const last = [percent(rest, whole), "", duration(rest), hidden.length > 0 ? element("button", { onclick }, label) : muted(label)];
    const lines = [...cells.slice(0, count), ...rest > 0 ? [cells[0].map((_, index) => last[index])] : []];
    container.replaceChildren(table(columns, lines));
  };
  draw(Math.max(3, rows.slice(0, FIRST_ROWS).filter((it) => it.delay_ns >= whole / 200).length));
  return container;
}

function victims({ victims, causes, total_ns }) {
  const isSplit = (cgroup) => victims.rows.some((it) => it.comm && it.cgroup === cgroup);
  const rows = victims.rows.map((victim) => {
    const { pod, cgroup, comm, main_comm } = victim;
    const where = pod && !view.has("pod") ? { pod, cgroup: null } : { cgroup };
    const url = changed({ unit: null, ...where, ...(comm && { comm }) });
    const name = comm ? [link(url, comm), muted(` in ${place(victim)}`)]
      : isSplit(cgroup) ? muted(`not known by name, in ${place(victim)}`)
      : [cgroup ? link(url, place(victim)) : "[unknown]", main_comm && muted(` (${main_comm})`)];
    const bar = shareBar(causes, victim.delays_ns, total_ns);
    return [percent(victim.delay_ns, total_ns), bar, duration(victim.delay_ns), name, victim.largest_part];
  });
  const columns = { Share: "figure", "": "brief", Delay: "figure", Victim: "", "Largest part": "" };
  return section("victims", "Who waited", muted("Delay adds up over threads, so a CPU hog can lead this list"),
    ranking(columns, rows, victims, total_ns));
}

function blockers({ blockers, causes, total_ns }) {
  const rows = blockers.rows.map((blocker) => {
    const { cause, cgroup, comm, frames, samples, delay_ns, quota_cgroup } = blocker;
    const name = [
      frames.length > 1 ? link(zoomUrl(frames), comm ?? frames.at(-1)) : muted("no task"),
      cgroup && muted(` in ${place(blocker)}`),
      quota_cgroup && muted(`, under the quota of ${quota_cgroup}`),
    ];
    const basis = plural(samples, "sample");
    const activity = blocker.function
      ? [element("code", {}, blocker.function), muted(` ${percent(blocker.function_share, 1)} of ${basis}`)]
      : muted(frames.length === 1 ? "" : samples > 0 ? `none stands out in ${basis}` : "not sampled");
    // The root cgroup holds every victim too, so it delays no other.
    const isNeighbour = cause === "other_cgroup" && cgroup && cgroup !== "/" && view.get("blocker") !== cgroup;
    const others = isNeighbour && element("a", { href: selected({ blocker: cgroup }), ariaLabel: `All victims of ${place(blocker)}` }, "Its victims");
    const bar = shareBar(causes, causes.map(({ name }) => name === cause ? delay_ns : 0), total_ns);
    return [percent(delay_ns, total_ns), bar, duration(delay_ns), name, causeLabel(causes, cause), activity, others];
  });
  const columns = { Share: "figure", "": "brief", Delay: "figure", Blocker: "", Cause: "brief", Function: "", " ": "brief" };
  return section("blockers", "Who had the CPU", null, ranking(columns, rows, blockers, total_ns));
}

function addFlameGraph(main, stacks) {
  const graph = element("div", {});
  main.append(section("flame", "What they were running", null, graph));
  const zoomTo = flameGraph(graph, stacks, (frames) => history.pushState(null, "", zoomUrl(frames)));
  onhashchange = () => {
    zoomTo(new URLSearchParams(location.hash.slice(1)).getAll("frame"));
    graph.parentElement.scrollIntoView({ block: "nearest" });
  };
  if (location.hash) onhashchange();
}

function incidents({ latest, count, threshold_ns, notes: lines }, causes, times) {
  const rows = latest.map((it) => [
    link(`?incident=${it.id}`, `#${it.id}`), it.time_ns ? dateAndTime(it.time_ns) : "unknown",
    `${it.is_minimum ? ">" : ""}${duration(it.delay_ns)}`, it.task, causeLabel(causes, it.cause ?? "unknown"), it.blocker,
  ]);
  const columns = { Incident: "brief", "Time (UTC)": "brief", Delay: "figure", Task: "", Cause: "brief", Blocker: "" };
  // The worst delay is sought among the victims, whoever caused it.
  const worst = !view.has("blocker") && link(changed({ ...times, incident: "worst" }), "Explain the longest delay");
  const more = count > rows.length ? [`these are the latest ${rows.length} of ${count}; choose a shorter period for others`] : [];
  const none = muted(`None is kept for this period. An incident is one delay of ${duration(threshold_ns)} or more.`);
  return section("incidents", "Incidents", worst, rows.length > 0 ? table(columns, rows) : none, notes([...more, ...lines]));
}

function addBlame(main, blame) {
  const { verdict, bars, total_ns } = blame;
  if (verdict) main.append(element("p", { id: "verdict", className: "verdict" }, verdict));
  main.append(controls(blame), ...blame.warnings.map(warning));
  if (!verdict) return;
  const period = muted(`${dateAndTime(blame.since_ns)} to ${dateAndTime(blame.until_ns)} UTC`);
  main.append(section("time", "Delay in each second", period, bars.length > 0 && chart(blame), notes([blame.coverage])));
  if (total_ns === 0) return;
  const isAboutVictims = filters.every(([name]) => name === "blocker");
  const hasSeveral = blame.victims.rows[0].delay_ns < 0.99 * total_ns;
  main.append(...(isAboutVictims ? [victims(blame), blockers(blame)] : hasSeveral ? [blockers(blame), victims(blame)] : [blockers(blame)]));
  addFlameGraph(main, blame.stacks);
}

export async function showPeriod(main) {
  let blame, problem;
  try {
    blame = await ask("blame", parameters([...SELECTORS, "since", "until"]));
  } catch (refusal) {
    if (refusal.status === 401) throw refusal;
    problem = refusal.message;
  }
  showTitle(blame?.host, title(blame));
  main.replaceChildren(heading(blame));
  if (blame) addBlame(main, blame);
  else main.append(controls(), warning(problem));

  // An agent that accounts for no blame still has incidents.
  const times = blame ? { since: rfc3339(blame.since_ns), until: rfc3339(blame.until_ns + 1e6) }
    : { since: view.get("since") ?? (view.has("until") ? null : DEFAULT_LENGTH), until: view.get("until") };
  try {
    const found = await ask("incidents", parameters(SELECTORS, times));
    found.notes = found.notes.filter((note) => !blame?.warnings.includes(note));
    main.append(incidents(found, blame?.causes ?? [], times));
  } catch (refusal) {
    if (refusal.message !== problem) main.append(warning(refusal.message));
  }
}
