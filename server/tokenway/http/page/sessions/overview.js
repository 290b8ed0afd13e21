// The chosen sessions, as a list or by their rewards, under the controls that choose them.

import { fill, h } from "../lib/dom.js";
import { time } from "../lib/format.js";
import { currentRoute } from "../lib/route.js";
import { failure } from "../lib/states.js";
import { button } from "../lib/widgets.js";
import { exportControl } from "./export.js";
import { chosen, filterControls, linkWith } from "./filters.js";
import { showSessions } from "./list.js";
import { keepPlace, placeHere } from "./place.js";
import { showRewards } from "./rewards.js";

const PARTS = [
  { show: null, label: "List", draw: showSessions },
  { show: "rewards", label: "Rewards", draw: showRewards },
];

/** `hasKeys` says whether the sessions may be those of several keys. */
export function overviewPage(hasKeys, onAddress) {
  const [tabs, results, age] = [
    h("nav.tabs", { ariaLabel: "Show" }),
    h("div.stack"),
    h("small.age"),
  ];
  const filters = filterControls(() => load({ rows: 0, scrolled: 0 }));
  const exporting = exportControl("Export these", chosen, "sessions.jsonl");
  let visit, loading;

  async function load(place) {
    if (visit.aborted) return;
    loading?.abort();
    loading = new AbortController();
    const signal = AbortSignal.any([visit, loading.signal]);
    const part = PARTS.find(({ show }) => show === currentRoute().params.get("show")) ?? PARTS[0];
    const tab = (own) =>
      h("a", { href: linkWith({ show: own.show }), ariaCurrent: own === part || null }, own.label);
    onAddress();
    filters.update();
    fill(tabs, PARTS.map(tab));
    fill(age);
    fill(results, h("div.state.loading", { role: "status" }, "Loading…"));
    try {
      await part.draw(results, { hasKeys, place, signal });
      signal.throwIfAborted();
      fill(age, `As of ${time(Date.now() / 1000)}`);
      keepPlace(results, place, signal);
    } catch (error) {
      if (!signal.aborted)
        fill(
          results,
          failure(error, () => load(place)),
        );
    }
  }

  const refresh = button("Refresh", () => load(placeHere()));
  const element = h(
    "div.stack",
    h("header.row", h("h1", "Sessions"), age, refresh, exporting.control),
    h("div.row.filters", tabs, filters.controls),
    exporting.outcome,
    results,
  );

  function enter(signal) {
    visit = signal;
    load(placeHere());
  }

  return { element, enter };
}
