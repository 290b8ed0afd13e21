// The chosen sessions, as a list or by their rewards, under the controls that choose them.

import { fill, h } from "../lib/dom.js";
import { time } from "../lib/format.js";
import { failure } from "../lib/states.js";
import { button } from "../lib/widgets.js";
import { addressEvents, linkWith, noteOverview, params } from "./address.js";
import { exportControl } from "./export.js";
import { chosen, filterControls } from "./filters.js";
import { showSessions } from "./list.js";
import { keepPlace, placeHere, TOP } from "./place.js";
import { showRewards } from "./rewards.js";

const PARTS = [
  { show: null, label: "List", draw: showSessions },
  { show: "rewards", label: "Rewards", draw: showRewards },
];

const shownPart = () => PARTS.find(({ show }) => show === params().show) ?? PARTS[0];

const tab = (part) =>
  h(
    "a",
    { href: linkWith({ show: part.show }), ariaCurrent: part === shownPart() || null },
    part.label,
  );

export function overviewPage() {
  const tabs = h("nav.tabs", { ariaLabel: "Show" });
  const [results, age] = [h("div.stack"), h("small.age")];
  const filters = filterControls(() => load(TOP));
  const exporting = exportControl("Export these", chosen, "sessions.jsonl");
  let hasKeys, visit, loading;

  function showAddress() {
    noteOverview();
    filters.update();
    fill(tabs, PARTS.map(tab));
  }

  async function load(place) {
    if (visit.aborted) return;
    loading?.abort();
    loading = new AbortController();
    const signal = AbortSignal.any([visit, loading.signal]);
    exporting.dismiss();
    fill(age);
    fill(results, h("div.state.loading", { role: "status" }, "Loading…"));
    try {
      await shownPart().draw(results, { hasKeys, place, signal });
      signal.throwIfAborted();
      fill(age, `As of ${time(Date.now() / 1000)}`);
      keepPlace(results, place, signal);
    } catch (error) {
      const retry = () => load(place);
      if (!signal.aborted) fill(results, failure(error, retry));
    }
  }

  /** `ofSeveralKeys` says whether the sessions may be. */
  function enter(ofSeveralKeys, signal) {
    [hasKeys, visit] = [ofSeveralKeys, signal];
    showAddress();
    load(placeHere());
  }

  addressEvents.addEventListener("change", showAddress);
  const refresh = button("Refresh", () => load(placeHere()));
  const element = h(
    "div.stack",
    h("header.row", h("h1", "Sessions"), age, refresh, exporting.control),
    h("div.row.filters", tabs, filters.controls),
    exporting.outcome,
    results,
  );
  return { element, enter };
}
