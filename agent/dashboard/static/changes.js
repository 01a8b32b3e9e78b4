// Sending a person's changes in order, each with the revisions that the person saw.

import { askName, call, reviewerName } from "./session.js";

const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(4)), (part) => part.toString(36)).join("");

/** What a change to `cells` is based on. Taken before any dialog, behind which the case may move on. */
export const basis = (view, cells = []) => ({
  revision: view.revision,
  after: view.waiting.at(-1) ?? null,
  cells: Object.fromEntries(cells.map((cell) => [cell.id, cell.revision])),
});

export class Changes {
  unsent = 0;
  #line = Promise.resolve();

  constructor(source, refresh) {
    this.source = source;
    this.refresh = refresh;
  }

  /** Shows the change in `view` at once, so that the next key press builds on it. */
  async send(view, change) {
    this.unsent += 1;
    const reviewer = reviewerName() || (await askName());
    const body = { ...change, id: newId(), reviewer };
    if (reviewer) preview(view, body);
    this.#line = this.#line
      .then(() => reviewer && call(this.source, { body }))
      .catch((error) => alert(`A change was not saved: ${error.message}`))
      .then(() => (this.unsent -= 1) || this.refresh(true));
    return Boolean(reviewer);
  }
}

function preview(view, { id, action, label, cells, reviewer }) {
  view.revision += 1;
  view.waiting.push(id);
  view.state = { sign_off: "verified", reopen: "complete" }[action] ?? view.state;
  for (const cell of view.cells.filter((each) => Object.hasOwn(cells, each.id))) {
    cell.revision += 1;
    if (action === "undo") continue;
    const standing = action === "exclude" ? "withdrawn" : "counted";
    Object.assign(cell, { label: label ?? cell.label, standing, doubted: cell.review, review: false, reviewed_by: reviewer });
  }
}
