// Shows the view that the URL asks for, and asks for the token if the agent wants one.

import { forgetToken, keepToken, token } from "./agent.js";
import { showIncident } from "./incident.js";
import { element, link, muted, view, warning } from "./parts.js";
import { showPeriod } from "./period.js";

const main = document.querySelector("main");
const forget = document.getElementById("forget");

function askForToken() {
  const wasRefused = token() !== null;
  forgetToken();
  // Without a name, not even a form that was sent could put it in a URL.
  const field = element("input", {
    type: "password", ariaLabel: "Token", required: true, autocomplete: "current-password",
    pattern: "\\s*[!-~]+\\s*", title: "One word of ASCII characters",
  });
  const remember = element("input", { type: "checkbox" });
  const onsubmit = (event) => {
    event.preventDefault();
    keepToken(field.value.trim(), remember.checked);
    show();
  };
  main.replaceChildren(element("section", { id: "token" },
    element("h1", {}, "This agent needs its token"),
    muted("It is in the file that the agent's api-token-file names. This tab keeps it until it is closed."),
    wasRefused && warning("the agent refused that token"),
    element("form", { onsubmit }, field,
      element("label", {}, remember, " Keep it in this browser, for other tabs and later visits"),
      element("button", {}, "Continue"))));
  field.focus();
}

async function show() {
  main.ariaBusy = "true";
  try {
    await (view.has("incident") ? showIncident(main, view.get("incident")) : showPeriod(main));
  } catch (problem) {
    if (problem.status === 401) askForToken();
    else main.replaceChildren(warning(problem.message), link("./", "Who waits on this host"));
  }
  forget.hidden = token() === null;
  main.ariaBusy = "false";
}

forget.onclick = () => {
  forgetToken();
  location.reload();
};
show();
