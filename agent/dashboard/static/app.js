// Chooses the page for the address, and keeps it up to date.

import { casePage } from "./case.js";
import { field, fill, h } from "./dom.js";
import { Refusal, call, session, showUser } from "./session.js";
import { stationsPage } from "./stations.js";
import { worklistPage } from "./worklist.js";

const POLL_MS = 1000;
const main = document.querySelector("main");
let page, version, timer;
let turn = 0;

function showLink(text, kind) {
  Object.assign(document.getElementById("link"), { textContent: text, className: kind });
}

/** Only the latest call's answer is shown, and none while the page has changes to send. */
async function refresh(force = false) {
  const mine = ++turn;
  clearTimeout(timer);
  if (force) version = null;
  try {
    const response = await call(page.source(), { headers: version ? { "If-None-Match": version } : {} });
    const view = response.status === 304 ? null : await response.json();
    if (mine === turn && view && !page.busy?.()) {
      version = response.headers.get("ETag");
      showLink(view.problem ? `No broker: ${view.problem}` : "Live", view.problem ? "down" : "up");
      page.show(view);
    }
  } catch (error) {
    if (mine !== turn) return;
    if (error.status === 401) return showLogin();
    if (error.status === 404) return fill(main, h("p.empty", "There is no such page."));
    version = null;
    showLink(error instanceof Refusal ? error.message : "The dashboard does not answer", "down");
    console.error(error);
  }
  if (mine === turn) timer = setTimeout(refresh, page.expectsNews?.() ? POLL_MS / 4 : POLL_MS);
}

function route() {
  const [, name, number] = location.hash.match(/^#\/(stations|cases|loose)\/?(\d*)$/) ?? [];
  if (name === "stations") page = stationsPage();
  else page = name ? casePage(`${name}/${number}`, refresh) : worklistPage(refresh);
  document.getElementById("to-stations").classList.toggle("here", name === "stations");
  document.getElementById("to-worklist").classList.toggle("here", !name);
  fill(main, page.node);
  refresh(true);
}

function showLogin() {
  page = null;
  const problem = h("p.problem", { role: "alert" });
  const form = h(
    "form.card.login",
    h("h1", "Log in"),
    field("Name", { name: "name", required: true, autocomplete: "username" }),
    field("Password", { name: "password", type: "password", required: true, autocomplete: "current-password" }),
    problem,
    h("button.primary", "Log in"),
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    call("login", { body: Object.fromEntries(new FormData(form)) }).then(start, (error) => fill(problem, error.message));
  };
  fill(main, form);
  form.elements.name.focus();
}

async function start() {
  try {
    Object.assign(session, await (await call("session")).json());
  } catch (error) {
    return error.status === 401 ? showLogin() : fill(main, h("p.empty", error.message));
  }
  showUser();
  window.onhashchange = route;
  route();
}

document.onkeydown = (event) => {
  if (!event.target.closest("input, dialog") && page?.press?.(event)) event.preventDefault();
};
start();
