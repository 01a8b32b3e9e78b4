// One case, or a station's results with no case: reading it, reviewing it and signing it off.

import { Changes, basis } from "./changes.js";
import { ask, field, fill, h, meter, toast } from "./dom.js";
import { Galleries } from "./galleries.js";
import { classForKey, inspector } from "./inspector.js";
import { summary } from "./summary.js";
import { plural, reported, stateChip } from "./words.js";

const EXPORTS = { html: "Report", csv: "CSV", fhir: "FHIR", hl7: "HL7" };
const dismissed = new Set();

/** Why the station would take no change to this case. */
function lock(view) {
  if (!view.case) return "These captures belong to no case, so they are not counted and cannot be reviewed.";
  if (view.superseded) return "The station has started a new state folder, so this case can no longer be changed.";
  if (view.status.commands?.includes("review") === false) return "This station takes no reviews. Add review to its mqtt.commands.";
  return null;
}

export function casePage(source, refresh) {
  const [head, banners, left, right] = [h(".head"), h(".banners"), h("aside.summary"), h("aside.inspector")];
  const galleries = new Galleries(showCell);
  const changes = new Changes(source, refresh);
  const undoable = [];
  let view, summarised;

  const editable = () => !lock(view) && view.state !== "verified";
  const refusals = () => (view.refused ?? []).filter(({ id }) => !dismissed.has(id));

  async function change(action, cells, label) {
    if (!editable()) return toast(lock(view) ?? "The case is signed off. Reopen it to change it.");
    if (!cells.length || !(await changes.send(view, { ...basis(view, cells), action, label }))) return false;
    if (action !== "undo") undoable.push(cells.map(({ id }) => id));
    return true;
  }

  async function decide(action, label) {
    const cells = galleries.chosen;
    const other = (cell) => !cells.includes(cell) && cell.standing !== "withdrawn";
    const next = galleries.next((cell) => cell.review && other(cell)) ?? galleries.next(other);
    if (!(await change(action, cells, label))) return;
    draw();
    galleries.moveTo(next);
  }

  async function confirmGallery(cells) {
    if (!editable()) return change();
    const unchecked = cells.filter((cell) => !cell.reviewed_by);
    if (unchecked.length && !(await change("confirm", unchecked))) return;
    draw();
    galleries.jump(galleries.groups.map(([, each]) => each).find((each) => each.some((cell) => !cell.reviewed_by))?.[0]);
  }

  async function undo(ids = undoable.at(-1)) {
    if (!ids) return toast("Nothing to undo.");
    const cells = view.cells.filter((cell) => ids.includes(cell.id));
    if (!(await change("undo", cells))) return;
    const done = undoable.findLastIndex((each) => each.some((id) => ids.includes(id)));
    if (done >= 0) undoable[done] = undoable[done].filter((id) => !ids.includes(id));
    if (undoable[done]?.length === 0) undoable.splice(done, 1);
    galleries.moveTo(cells[0]);
  }

  async function sign(action, heading, verb, ...notes) {
    const [seen, shown] = [basis(view), view];
    const answer = await ask(heading, verb, notes, field("Comment (optional)", { name: "comment", maxLength: 2000, autocomplete: "off" }));
    if (answer && (await changes.send(shown, { ...seen, action, comment: answer.comment }))) draw();
  }

  function signOff() {
    if (!editable()) return change();
    const pending = view.cells.filter((cell) => cell.review);
    if (pending.length) return galleries.moveTo(pending[0]), toast(`Still to review: ${plural(pending.length, "cell")}.`);
    if (!view.whole) return toast("Some of this case's cells have not arrived yet.");
    const unchecked = galleries.groups.filter(([, cells]) => cells.some((cell) => !cell.reviewed_by)).length;
    const { case_id: name, wbc_count: count, target_count: target } = view.case;
    return sign(
      "sign_off",
      `Sign off ${name}?`,
      "Sign off",
      count < target && h("p.pending", `Only ${count} of ${target} leukocytes have been counted.`),
      refusals().length > 0 && h("p.problem", `The station refused ${plural(refusals().length, "change")} to this case.`),
      h("p.muted", unchecked ? `Galleries not confirmed: ${unchecked}. The case will not be used for calibration.` : "Every gallery is confirmed, so calibration can learn from this case."),
    );
  }

  const reopen = () => sign("reopen", `Reopen ${view.case.case_id}?`, "Reopen", h("p.muted", "It will be unverified until it is signed off again."));
  const act = {
    confirm: () => decide("confirm"),
    exclude: () => decide("exclude"),
    reclassify: (label) => decide("reclassify", label),
    undoHere: () => undo([galleries.cursor]),
  };
  const keys = {
    enter: act.confirm,
    x: act.exclude,
    c: () => confirmGallery(galleries.groups.find(([, cells]) => cells.includes(galleries.current))?.[1] ?? []),
    n: () => galleries.moveTo(galleries.next((cell) => cell.review)),
    u: () => undo(),
    s: signOff,
  };

  function showCell() {
    const cell = galleries.current;
    const options = { awaited: view.awaited_images.includes(cell?.image_id), count: galleries.selected.size, act: editable() && act };
    fill(right, cell && inspector(cell, options));
  }

  function drawHead() {
    const result = view.case;
    const pending = view.cells.filter((cell) => cell.review).length;
    const button = (name, key, text, onclick, disabled = false) => h(name, { onclick, disabled }, key && h("kbd", key), text);
    const link = ([format, text]) => h("a", { href: `api/${source}/${format}`, target: "_blank" }, text);
    document.title = `${result?.case_id ?? "No case"} · wbc-agent`;
    fill(
      head,
      h(".title", h("h1", result?.case_id ?? "Results with no case"), h("small", `${view.site} / ${view.station}`, result && ` · revision ${result.revision}`)),
      result && [
        stateChip(result.state, result.held_cells),
        h(".progress", `${result.wbc_count} of ${result.target_count} leukocytes`, meter(result.wbc_count / result.target_count)),
        pending > 0 && h("b.pending", `${pending} for review`),
        result.rejected_captures > 0 && h("span.problem", `${plural(result.rejected_captures, "capture")} rejected`),
        view.waiting.length > 0 && h("span.muted.waiting", `Sending ${plural(view.waiting.length, "change")}…`),
        h("span.spacer"),
        h("nav.exports", Object.entries(EXPORTS).map(link)),
        editable() && [button("button", "u", "Undo", keys.u, !undoable.length), button("button.primary", "s", "Sign off", signOff)],
        !lock(view) && view.state === "verified" && button("button", null, "Reopen", reopen),
      ],
    );
  }

  function drawBanners() {
    const away = view.status.state !== "online" || view.problem;
    const dismiss = () => (refusals().forEach(({ id }) => dismissed.add(id)), drawBanners());
    const reasons = [...new Set(refusals().map(({ by, reason }) => `${reason} (${by})`))].join("; ");
    fill(
      banners,
      lock(view) && h("p.banner", lock(view)),
      !lock(view) && away && h("p.banner", "The station cannot be reached. Changes are kept, and the differential follows when it is back."),
      view.whole === false && h("p.banner", "Some of this case's cells have not arrived. The station is asked for them."),
      view.state === "verified" && view.case.held_cells > 0 && h("p.banner", `${plural(view.case.held_cells, "cell")} came after sign-off. Reopen the case to count or exclude them.`),
      reasons && h("p.banner.refused", { role: "alert" }, `The station refused ${plural(refusals().length, "change")}: ${reasons}`, h("button", { onclick: dismiss }, "Dismiss")),
    );
  }

  function draw() {
    drawHead();
    drawBanners();
    const state = `${view.case?.revision} ${view.rejected.length}`;
    if (state !== summarised) fill(left, summary(view, (name) => galleries.jump(galleries.cells.find((cell) => reported(cell.label) === name))));
    summarised = state;
    galleries.show(view.cells, new Set(view.awaited_images), editable() && confirmGallery);
  }

  return {
    node: h(".case", head, banners, h(".columns", left, galleries.node, right)),
    source: () => source,
    busy: () => changes.unsent > 0,
    expectsNews: () => view?.waiting?.length > 0 && view.status.state === "online",
    show(latest) {
      view = latest;
      draw();
    },
    press(event) {
      const key = event.key.toLowerCase();
      if (!view || event.altKey) return false;
      if (event.ctrlKey || event.metaKey) return key === "z" && (undo(), true);
      if (key.startsWith("arrow")) return galleries.step(event.key, event.shiftKey), true;
      if (key === "enter" && event.target.closest("a, button, summary")) return false;
      const action = classForKey(key) ? () => act.reclassify(classForKey(key)) : keys[key];
      // A key that is held down must not confirm cells that nobody has looked at.
      if (action && !event.repeat) action();
      return Boolean(action);
    },
  };
}
