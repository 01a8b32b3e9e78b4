// The left of a case's page: flags, the differential, rejected captures and signatures.

import { h } from "./dom.js";
import { session } from "./session.js";
import { flagName, plural, raisedFlags, reported, title, when } from "./words.js";

const ARROWS = { L: "↓ ", H: "↑ " };
const span = (name, from, to) => h(name, { style: { left: `${from}%`, width: `${to - from}%` } });

function differential(result, shares, jump) {
  const counts = new Map();
  for (const [name, count] of Object.entries(result.counts)) counts.set(reported(name), (counts.get(reported(name)) ?? 0) + count);
  const row = (name, figure, ...more) =>
    h(counts.get(name) ? ".share" : ".share.muted", { onclick: () => jump(name) }, h("span", title(name)), h("span.muted", counts.get(name)), h("b", figure), more);
  const arrow = (name) => shares[name].side in ARROWS && h("span.problem", ARROWS[shares[name].side]);
  const leukocyte = (name) => {
    const [share, low, high] = ["", "_low", "_high"].map((end) => result[`${name}_percent${end}`]);
    const range = result.reference_ranges[name];
    return row(
      name,
      [arrow(name), `${shares[name].shown}%`],
      h(".scale", range && span("i.range", ...range), span("i.interval", low, high), span("i.point", share, share)),
      h("small", h("span", `95%: ${shares[name].interval || "–"}`), range && h("span", `Reference ${range[0]}–${range[1]}`)),
    );
  };
  const perHundred = [[arrow("erythroblast"), shares.erythroblast.shown], h("small", "Per 100 leukocytes")];
  const { leukocytes } = session.wording;
  const others = [...counts.keys()].filter((name) => !leukocytes.includes(name) && (counts.get(name) || name === "erythroblast"));
  return [leukocytes.map(leukocyte), others.map((name) => row(name, ...(name === "erythroblast" ? perHundred : [])))];
}

function flags(values) {
  const raised = raisedFlags(values);
  const listed = (value, text) => {
    const names = Object.keys(values).filter((flag) => values[flag] === value);
    return names.length > 0 && h("details", h("summary", `${names.length} ${text}`), h("small", names.map(flagName).join(", ")));
  };
  return [
    h(".chips", raised.length ? raised : h("span.muted", "None raised")),
    Object.values(values).includes("possible") && h("small", "? is possible, but not certain."),
    h(".rest", listed("negative", "negative"), listed("not_assessed", "not assessed")),
  ];
}

export function summary({ case: result, shares, rejected }, jump) {
  const section = (heading, ...content) => h("section", h("h3", heading), content);
  const signature = ({ action, by, time, comment }) =>
    h("p", `${action === "sign_off" ? "Signed off" : "Reopened"} by ${by || "the station"}`, h("small", when(time)), comment && h("q", comment));
  return [
    result && section("Flags", flags(result.flags)),
    result?.history.length > 0 && section("Signatures", result.history.map(signature)),
    result && section("Differential", differential(result, shares, jump), typeof result.immature_percent === "number" && h("small", `Immature, by the bagged heads: ${result.immature_percent.toFixed(1)}%`)),
    section(
      rejected.length ? plural(rejected.length, "rejected capture") : "No rejected captures",
      rejected.map(({ capture, reason }) => h("p", capture, h("small.problem", reason))),
    ),
  ];
}
