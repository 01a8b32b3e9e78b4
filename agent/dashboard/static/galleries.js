// The middle of a case's page: cells by class, with a cursor and a selection.

import { fill, h } from "./dom.js";
import { picture } from "./inspector.js";
import { session } from "./session.js";
import { reported, title } from "./words.js";

const HELD = "came_after_sign-off";
const EXCLUDED = "excluded";

const galleryOf = (cell) => ({ held: HELD, withdrawn: EXCLUDED })[cell.standing] ?? cell.label;
// A cell keeps its place once it has been reviewed, so nothing moves under the pointer.
const wasDoubtful = (cell) => cell.review || cell.history[0]?.was_review_reasons.length > 0 || cell.doubted === true;

function place(name) {
  const order = [HELD, "blast", "immature_granulocyte", "reactive_lymphocyte", "erythroblast", ...session.wording.classes];
  return name === EXCLUDED ? Infinity : (order.indexOf(reported(name)) + 1 || order.length + 1);
}

export class Galleries {
  node = h(".galleries");
  groups = []; // [name, cells]
  cursor = null;
  selected = new Set();
  #anchor = null;
  #tiles = new Map();

  constructor(onMove) {
    this.onMove = onMove;
  }

  get cells() {
    return this.groups.flatMap(([, cells]) => cells);
  }

  get current() {
    return this.cells.find((cell) => cell.id === this.cursor);
  }

  get chosen() {
    return this.cells.filter((cell) => this.selected.has(cell.id));
  }

  /** `confirm` takes a gallery's cells, and is absent where nothing can be changed. */
  show(cells, awaited, confirm) {
    const groups = new Map();
    for (const cell of cells) {
      if (cell.standing === "withdrawn" && !cell.reviewed_by) continue;
      if (!groups.has(galleryOf(cell))) groups.set(galleryOf(cell), []);
      groups.get(galleryOf(cell)).push(cell);
    }
    this.groups = [...groups].sort(([a], [b]) => place(a) - place(b) || a.localeCompare(b));
    for (const [, members] of this.groups) members.sort((a, b) => wasDoubtful(b) - wasDoubtful(a) || a.confidence - b.confidence);
    const sections = this.groups.map(([name, members]) => this.#section(name, members, awaited, confirm));
    const { scrollTop } = this.node;
    fill(this.node, sections.length ? sections : h("p.empty", "No cells yet."));
    this.node.scrollTop = scrollTop;
    if (this.current) this.#paint();
    else this.jump(this.cells.find((cell) => cell.review) ?? this.cells[0]);
  }

  moveTo(cell, { extend = false, toggle = false, scroll = true } = {}) {
    if (!cell) return;
    const ids = this.cells.map(({ id }) => id);
    this.cursor = cell.id;
    if (extend && ids.includes(this.#anchor)) {
      const ends = [ids.indexOf(this.#anchor), ids.indexOf(cell.id)];
      this.selected = new Set(ids.slice(Math.min(...ends), Math.max(...ends) + 1));
    } else {
      if (!toggle) this.selected.clear();
      if (!this.selected.delete(cell.id)) this.selected.add(cell.id);
      this.#anchor = cell.id;
    }
    this.#paint();
    if (scroll) this.#tiles.get(cell.id).scrollIntoView({ block: "nearest" });
  }

  /** The first cell after the cursor that passes, going round at the end. */
  next(passes) {
    const cells = this.cells;
    const at = cells.indexOf(this.current) + 1;
    return [...cells.slice(at), ...cells.slice(0, at)].find(passes);
  }

  step(key, extend) {
    const cells = this.cells;
    const forward = key === "ArrowRight" || key === "ArrowDown";
    const at = cells.indexOf(this.current);
    let ahead = forward ? cells.slice(at + 1) : cells.slice(0, at).reverse();
    if (at >= 0 && (key === "ArrowUp" || key === "ArrowDown")) {
      const box = (cell) => this.#tiles.get(cell.id).getBoundingClientRect();
      const here = box(cells[at]);
      const row = ahead.map(box).find(({ top }) => top !== here.top)?.top;
      const distance = (cell) => Math.abs(box(cell).left - here.left);
      ahead = ahead.filter((cell) => box(cell).top === row).sort((a, b) => distance(a) - distance(b));
    }
    this.moveTo(ahead[0], { extend });
  }

  jump(cell) {
    if (!cell) return;
    this.moveTo(cell, { scroll: false });
    this.#tiles.get(cell.id).closest("section").scrollIntoView();
  }

  #section(name, cells, awaited, confirm) {
    const pending = cells.filter((cell) => cell.review).length;
    const confirmed = cells.every((cell) => cell.reviewed_by);
    const button = confirm && h("button", { onclick: () => confirm(cells) }, h("kbd", "c"), "Confirm all");
    return h(
      "section.gallery",
      h(
        ".bar",
        h("h2", title(name)),
        h("span.muted", cells.length),
        pending > 0 && h("span.chip.possible", `${pending} for review`),
        h("span.spacer"),
        name !== EXCLUDED && (confirmed ? h("span.tick", "✓ Confirmed") : button),
      ),
      h(".tiles", cells.map((cell) => this.#tile(cell, awaited.has(cell.image_id)))),
    );
  }

  #tile(cell, awaited) {
    if (!this.#tiles.has(cell.id)) this.#tiles.set(cell.id, h(".tile"));
    const tile = this.#tiles.get(cell.id);
    const image = `${cell.image_id} ${awaited}`;
    if (tile.image !== image) fill(tile, picture(cell, awaited));
    tile.image = image;
    tile.dataset.cell = cell.id;
    tile.classList.toggle("review", cell.review);
    tile.classList.toggle("checked", Boolean(cell.reviewed_by));
    tile.onclick = (event) => this.moveTo(cell, { extend: event.shiftKey, toggle: event.ctrlKey || event.metaKey });
    return tile;
  }

  #paint() {
    for (const [id, tile] of this.#tiles) tile.classList.toggle("selected", this.selected.has(id));
    this.onMove();
  }
}
