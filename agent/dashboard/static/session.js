// Talking to the dashboard, and knowing who is at the keyboard.

import { ask, field, fill } from "./dom.js";

export const session = { user: null, wording: null };

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function call(path, { body, headers } = {}) {
  const post = body && {
    method: "POST",
    body: JSON.stringify(body),
    headers: { "Content-Type": "application/json" },
  };
  const response = await fetch(`api/${path}`, post || { headers });
  if (response.status >= 400) throw new Refusal((await response.json()).error, response.status);
  return response;
}

export const reviewerName = () => session.user || localStorage.getItem("reviewer");

/** With no logins, changes carry the name that the person gives. */
export async function askName() {
  const name = { name: "name", required: true, maxLength: 100, pattern: ".*\\S.*", value: reviewerName() ?? "" };
  const answer = await ask("Who is reviewing?", "Continue", field("Your name goes on each change", name));
  if (answer) localStorage.setItem("reviewer", answer.name.trim());
  showUser();
  return answer && reviewerName();
}

export function showUser() {
  const button = document.getElementById("user");
  fill(button, session.user ? `Log out ${session.user}` : reviewerName() || "Set your name");
  button.onclick = session.user ? () => call("logout", { body: {} }).then(() => location.reload()) : askName;
}
