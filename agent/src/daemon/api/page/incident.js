// The view of one delay or slow call.

import { ask } from "./agent.js";
import { duration } from "./flame_graph.js";
import {
  SELECTORS, dateAndTime, element, legend, link, muted, notes, parameters, percent, plural, rfc3339, row,
  section, shareBar, showTitle, table,
} from "./parts.js";

const AROUND_NS = 5 * 60e9;
const SOURCES = {
  hardware_trace: "Functions from hardware trace",
  stack_samples: "Functions from stack samples",
  nearby_stack_samples: "Functions from stack samples around the delay",
};

function causesOf({ causes_ns, delay_ns }, causes) {
  const delays = causes.map(({ name }) => causes_ns[name] ?? 0);
  const bar = shareBar(causes, delays, delay_ns);
  bar.classList.add("wide");
  return section("causes", "Causes", null, bar, legend(causes, delays));
}

function blockers({ blockers, unlisted_ns, incident }, around) {
  const line = (time, ...cells) => [percent(time, incident.delay_ns), duration(time), ...cells];
  const stack = ({ share, frames }) =>
    element("div", { className: "stack" }, muted(percent(share, 1)), element("code", {}, frames.join(" < ")));
  const rows = blockers.map(({ label, group, details }) => {
    const isNeighbour = group && group !== "/" && group !== incident.group;
    return line(details.run_ns,
      [label, details.samples > 0 && muted(`, ${plural(details.samples, "sample")}`), ...details.stacks.map(stack)],
      isNeighbour && link(around({ blocker: group }), "Its victims"));
  });
  const rest = [[unlisted_ns, "other tasks"], [incident.idle_ns, "idle"], [incident.unknown_ns, "not recorded"]];
  rows.push(...rest.filter(([time]) => time > 0).map(([time, what]) => line(time, muted(what), "")));
  return rows.length > 0 && section("blockers", "On the CPU meanwhile",
    muted(SOURCES[incident.functions_from] ?? "No functions were traced or sampled"),
    table({ Share: "figure", Time: "figure", "Task, and its stacks from the innermost function": "", "": "brief" }, rows));
}

// `id` is a number, or `worst` for the selected tasks' longest delay.
export async function showIncident(main, id) {
  const answer = await (id === "worst"
    ? ask("explain", parameters([...SELECTORS, "since", "until"]))
    : ask(`incidents/${encodeURIComponent(id)}`));
  const { incident, time_ns } = answer;
  const title = id === "worst" ? "The longest delay" : `Incident ${incident.id}`;
  const times = time_ns ? { since: rfc3339(time_ns - AROUND_NS), until: rfc3339(time_ns + AROUND_NS) } : {};
  const around = (selection) => `?${new URLSearchParams({ ...selection, ...times })}`;
  const home = incident.pod ? `pod ${incident.pod}` : incident.group;
  showTitle(answer.host, title);
  main.replaceChildren(...[
    row(element("h1", {}, title), time_ns && muted(`until ${dateAndTime(time_ns)} UTC, on CPU ${incident.cpu}`)),
    element("p", { id: "verdict", className: "verdict" }, answer.verdict),
    row(incident.group && link(around({ cgroup: incident.group }), `All delay of ${home} around then`),
      link(around({}), "The whole host around then")),
    incident.causes_ns && causesOf(incident, answer.causes),
    blockers(answer, around),
    notes(incident.coverage ?? []),
    // Only the text has all of a slow call.
    element("section", {}, element("details", { open: Boolean(incident.call) },
      element("summary", {}, "All details, as ", element("code", {}, "runlag explain"), " prints them"),
      element("pre", { tabIndex: 0 }, answer.text))),
  ].filter(Boolean));
}
