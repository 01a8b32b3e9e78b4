import { h } from "./dom.js";
import { session } from "./session.js";

export const title = (name) => name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " ");
export const plural = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
export const reported = (name) => (Object.hasOwn(session.wording.parents, name) ? session.wording.parents[name] : name);

const dates = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
export const when = (time) => (Number.isNaN(Date.parse(time)) ? time : dates.format(new Date(time)));

export function flagName(flag) {
  const [, name, side] = flag.match(/^(.+)_(high|low)$/) ?? [];
  return side ? `${title(name)}s ${side}` : (session.wording.flags[flag] ?? title(flag));
}

export function raisedFlags(flags) {
  return ["positive", "possible"].flatMap((value) =>
    Object.keys(flags)
      .filter((flag) => flags[flag] === value)
      .map((flag) => h(`span.chip.${value}`, { title: title(value) }, flagName(flag), value === "possible" && "?")),
  );
}

const STATES = { open: "Counting", complete: "Ready for review", verified: "Signed off" };
export const stateChip = (state, held) =>
  state === "verified" && held ? h("span.chip.possible", "Cells after sign-off") : h(`span.chip.${state}`, STATES[state]);
