// The Status view: the server, its models and replicas, and usage. It refreshes while it is seen.

import { getJson } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { time } from "../lib/format.js";
import { linkTo } from "../lib/route.js";
import { select } from "../lib/widgets.js";
import { loadTable, modelCard, replicaTable, tiles, usageTable } from "./parts.js";
import { Polled } from "./polling.js";

const STATUS_POLLING = {
  seconds: 2,
  whenSilent: "The server does not answer. It may hang, or be overloaded.",
};
const USAGE_POLLING = { seconds: 30, whenSilent: "The server or its store is slow to answer." };
const PERIODS = [
  ["", "All time"],
  [3600, "Last hour"],
  [86400, "Last 24 hours"],
  [2592000, "Last 30 days"],
];

const section = (title, notes, ...content) =>
  h("section.stack", h("header.row", h("h2", title), notes), content);

function usageSection() {
  const rows = usageTable();
  const period = select(PERIODS, { ariaLabel: "Period" });
  const start = h("small");

  function read(signal) {
    const since = period.value && Math.floor(Date.now() / 1000 - period.value);
    return getJson("v1/usage", { params: { since }, signal });
  }

  function show(usage, isStale) {
    rows.element.classList.toggle("faded", isStale && usage !== null);
    // The server keeps older usage by the hour, and says where it began to count.
    start.textContent = usage?.since ? `Counted from ${time(usage.since)}.` : "";
    if (usage) rows.show(usage.data);
    else rows.say(isStale ? "The usage of this period could not be read." : "Loading…");
  }

  const polled = new Polled(read, show, USAGE_POLLING);

  function enter(params, signal) {
    let ofPeriod;
    function restart() {
      history.replaceState(null, "", linkTo("status", { period: period.value }));
      ofPeriod?.abort();
      ofPeriod = new AbortController();
      polled.forget();
      polled.run(AbortSignal.any([signal, ofPeriod.signal]));
    }
    period.value = params.get("period") ?? period.value;
    if (period.selectedIndex < 0) period.selectedIndex = 0;
    period.onchange = restart;
    restart();
  }

  const content = [polled.problem, rows.element, start];
  return { element: section("Usage by key", [polled.age, period], content), enter };
}

export function statusView() {
  const [load, replicas, usage] = [loadTable(), replicaTable(), usageSection()];
  const [summary, storeProblem, cards] = [h("div.tiles"), h("div"), h("div.stack")];
  const loadNote = h("small");
  let shownCards;

  function show(status, isStale) {
    for (const part of [summary, load.element, replicas.element, cards]) {
      part.classList.toggle("faded", isStale);
    }
    if (status === null) {
      return [load, replicas].forEach((own) => own.say(isStale ? "Unknown." : "Loading…"));
    }
    const models = status.models.map((model) => ({ ...model, isStale }));
    const problem = isStale ? null : status.store_problem;
    if (storeProblem.textContent !== (problem ?? "")) {
      fill(storeProblem, problem && h("p.notice.bad", { role: "alert" }, problem));
    }
    fill(summary, tiles(status, isStale));
    load.show(models);
    loadNote.textContent = "Means and failovers are since the start.";
    if (status.workers > 1) loadNote.append(" “Running” counts one worker's requests.");
    replicas.show(
      models.flatMap(({ id, replicas }) => replicas.map((own) => ({ id, isStale, ...own }))),
    );
    // The load changes all the time, and a card that is drawn again loses the reader's selection.
    const drawn = models.map(modelCard);
    const text = drawn.map((card) => card.textContent).join();
    if (shownCards !== (shownCards = text)) fill(cards, drawn);
  }

  const polled = new Polled((signal) => getJson("status", { signal }), show, STATUS_POLLING);

  function enter(params, signal) {
    polled.run(signal);
    usage.enter(params, signal);
  }

  const element = h(
    "div.view.sheet.status",
    h("header.row", h("h1", "Status"), polled.age),
    polled.problem,
    storeProblem,
    summary,
    section("Load", loadNote, load.element),
    section("Replicas", null, replicas.element),
    usage.element,
    section("Models", null, cards),
  );
  return { element, enter };
}
