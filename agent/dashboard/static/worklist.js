import { fill, h, meter, table } from "./dom.js";
import { plural, raisedFlags, stateChip, when } from "./words.js";

const SHELVES = { todo: "To do", signed: "Signed off", all: "All" };
const query = { shelf: "todo", search: "", page: 0 }; // kept while a case is open

function row(entry) {
  const href = `#/cases/${entry.number}`;
  return h(
    "tr",
    { onclick: (event) => event.target.closest("a") || (location.hash = href) },
    h("td", h("a.name", { href }, entry.case_id)),
    h("td", h(".chips", raisedFlags(entry.flags))),
    h("td", stateChip(entry.state, entry.held_cells), entry.verified_by && h("small", `by ${entry.verified_by}`)),
    h("td", `${entry.wbc_count} of ${entry.target_count}`, meter(entry.wbc_count / entry.target_count)),
    h(
      "td",
      entry.pending_review ? h("b.pending", plural(entry.pending_review, "cell")) : h("span.muted", "None"),
      entry.rejected_captures > 0 && h("small.problem", `${plural(entry.rejected_captures, "capture")} rejected`),
    ),
    h("td", entry.station, h("small", entry.site)),
    h("td.muted", when(entry.time)),
  );
}

export function worklistPage(refresh) {
  const change = (changes) => (Object.assign(query, { page: 0 }, changes), refresh(true));
  const search = h("input", {
    type: "search",
    value: query.search,
    placeholder: "Search by case, station, flag or signer  ( / )",
    ariaLabel: "Search",
    // A case that is looked up by name is wanted whether or not it has been signed.
    oninput: () => change({ search: search.value, shelf: search.value ? "all" : "todo" }),
  });
  const [tabs, list] = [h(".tabs"), h("div")];
  const turn = (text, by, possible) =>
    h("button", { disabled: !possible, onclick: () => change({ page: query.page + by }) }, text);
  document.title = "Worklist · wbc-agent";
  return {
    node: h(".page", h(".bar", h("h1", "Worklist"), tabs, search), list),
    source: () => `cases?${new URLSearchParams(query)}`,
    press: (event) => event.key === "/" && (search.focus(), true),
    show({ cases, more }) {
      const tab = ([shelf, text]) => h(shelf === query.shelf ? "button.here" : "button", { onclick: () => change({ shelf }) }, text);
      fill(tabs, Object.entries(SHELVES).map(tab));
      const headings = ["Case", "Flags", "State", "Leukocytes", "For review", "Station", "Updated"];
      const nothing = query.search ? "No case matches." : "No cases here. They appear as stations publish them.";
      fill(
        list,
        h(".card.flush", cases.length ? table("worklist", headings, cases.map(row)) : h("p.empty", nothing)),
        (more || query.page > 0) && h(".buttons", turn("Previous", -1, query.page > 0), turn("Next", 1, more)),
      );
    },
  };
}
