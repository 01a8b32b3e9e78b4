// The right of a case's page: the cell under the cursor, and what can be done with it.

import { h, meter } from "./dom.js";
import { session } from "./session.js";
import { plural, title, when } from "./words.js";

const SHOWN_PROBABILITIES = 4;
const HEAT_PX = 96;
const CLASS_KEYS = "123456789pma"; // in the order of the reported classes

export const classForKey = (key) => session.wording.classes[[...CLASS_KEYS].indexOf(key)];

export function picture(cell, awaited) {
  if (!cell.image_id || awaited) return h(".missing", awaited ? "On its way" : "No image");
  return h("img", { src: `api/images/${encodeURIComponent(cell.image_id)}`, alt: title(cell.label), draggable: false });
}

/** The map is enlarged first and coloured after, so that its contours are smooth. */
function heat(map) {
  const small = h("canvas", { width: map[0].length, height: map.length });
  const grey = map.flat().flatMap((value) => [255 * value, 0, 0, 255]);
  small.getContext("2d").putImageData(new ImageData(Uint8ClampedArray.from(grey), small.width), 0, 0);
  const canvas = h("canvas.heat", { width: HEAT_PX, height: HEAT_PX });
  const context = canvas.getContext("2d", { willReadFrequently: true });
  context.imageSmoothingQuality = "high";
  context.drawImage(small, 0, 0, HEAT_PX, HEAT_PX);
  const image = context.getImageData(0, 0, HEAT_PX, HEAT_PX);
  for (let at = 0; at < image.data.length; at += 4) {
    const value = image.data[at] / 255;
    image.data.set([20 + 470 * value, 20 + 215 * value ** 2, 90 - 90 * value, 150 - 20 * value], at);
  }
  context.putImageData(image, 0, 0);
  return canvas;
}

function probabilities(cell) {
  const ranked = Object.entries(cell.probabilities).sort((a, b) => b[1] - a[1]);
  return ranked
    .filter(([name], rank) => rank < SHOWN_PROBABILITIES || cell.prediction_set.includes(name))
    .map(([name, share]) =>
      h(cell.prediction_set.includes(name) ? ".odds.in-set" : ".odds", h("span", title(name)), meter(share), h("span", `${(100 * share).toFixed(1)}%`)),
    );
}

function change({ action, by, time, label, was_label: was }) {
  const what = { confirm: `Confirmed as ${title(label)}`, exclude: "Excluded", undo: `Undone, back to ${title(label)}` };
  return h("small", `${what[action] ?? `${title(was)} → ${title(label)}`}: ${by}, ${when(time)}`);
}

function actions(cell, count, act) {
  const button = (name, key, text, onclick) => h(name, { onclick }, h("kbd", key ?? ""), h("span", text));
  const { classes } = session.wording;
  const names = [...new Set([...classes, ...Object.keys(cell.probabilities)])];
  return h(
    "section",
    h("h3", count > 1 ? `Reclassify ${plural(count, "cell")}` : "Reclassify"),
    h(
      ".actions",
      names.map((name) => button("button", CLASS_KEYS[classes.indexOf(name)], title(name), () => act.reclassify(name))),
      button("button", "x", "Exclude", act.exclude),
      button("button.primary", "↵", "Confirm", act.confirm),
    ),
    h("small", "Arrows move; Shift or Ctrl selects more; N finds the next for review."),
  );
}

export function inspector(cell, { awaited, count, act }) {
  const figure = (caption, ...content) => h("figure", h(".frame", picture(cell, awaited), content), h("figcaption", caption));
  const pending = cell.review && h("ul.reasons", cell.review_reasons.map((why) => h("li", session.wording.reasons[why] ?? title(why))));
  const attention = `Attention entropy ${cell.attention_entropy.toFixed(2)}, member overlap ${cell.attention_overlap.toFixed(2)}`;
  return [
    h(
      "section",
      h(".bar", h("h2", title(cell.label)), cell.review ? h("span.chip.possible", "For review") : h("span.muted", cell.reviewed_by ? `✓ ${cell.reviewed_by}` : "By the model")),
      h(".pair", figure("Cell"), cell.heat_map.length > 0 && figure("The model's evidence", heat(cell.heat_map))),
      pending,
      h("p.set", h("span.muted", "Prediction set: "), cell.prediction_set.map(title).join(", ") || "empty"),
      probabilities(cell),
      cell.tandem_label && h("small", `Second step: ${title(cell.tandem_label)}${cell.tandem_disagreed ? ", against the ensemble" : ""}`),
      typeof cell.immature_probability === "number" && h("small", `Immature: ${(100 * cell.immature_probability).toFixed(0)}%`),
    ),
    act && actions(cell, count, act),
    h(
      "section",
      cell.history.map(change),
      act && cell.reviewed_by && h("button", { onclick: act.undoHere }, "Undo this cell's last change"),
      h("small", attention),
      h("small", `${cell.capture} at ${Math.round(cell.x)}, ${Math.round(cell.y)}`),
    ),
  ];
}
