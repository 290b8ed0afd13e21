// The Status view: the server, its models and replicas, and usage. It refreshes while it is seen.

import { getJson } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { number } from "../lib/format.js";
import { failure } from "../lib/states.js";
import { badge, facts, select } from "../lib/widgets.js";
import { loadTable, modelCard, replicaTable, usageTable } from "./parts.js";

const STATUS_SECONDS = 2;
const USAGE_SECONDS = 30;
const PERIODS = [
  ["", "All time"],
  [3600, "Last hour"],
  [86400, "Last 24 hours"],
  [2592000, "Last 30 days"],
];

/** Repeats `work` until the signal aborts. While it fails, `problem` says why. */
async function poll(work, seconds, problem, signal) {
  while (!signal.aborted) {
    try {
      if (!document.hidden) await work(signal);
      fill(problem);
    } catch (error) {
      if (!signal.aborted && problem.textContent !== error.message) fill(problem, failure(error));
    }
    await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
  }
}

function overview(status) {
  const { key, models } = status;
  const down = models.filter(({ problem }) => problem).length;
  const health = down
    ? badge(`${down} of ${models.length} models down`, "bad")
    : badge("Serving", "good");
  return facts({
    Server: status.draining ? badge("Shutting down", "warn") : health,
    Store: status.store_up ? badge("Up", "good") : badge("Down", "bad"),
    "Requests in flight": `${number(status.requests_in_flight)} of ${number(status.max_concurrent_requests)}`,
    Workers: number(status.workers),
    Recording: status.record,
    Version: status.version,
    "Your requests a minute": key.requests_per_minute && number(key.requests_per_minute),
    "Your tokens a minute": key.tokens_per_minute && number(key.tokens_per_minute),
    "Your tokens a day": key.tokens_per_day && number(key.tokens_per_day),
  });
}

/** What has not changed is left alone, and with it the reader's selection and focus. */
function onChange(show) {
  let shown;
  return (value) => {
    if (shown !== (shown = JSON.stringify(value))) show(value);
  };
}

export function statusView() {
  const [load, replicas, usage] = [loadTable(), replicaTable(), usageTable()];
  const tiles = h("div.tiles", h("div.state.loading", { role: "status" }, "Loading…"));
  const [cards, problem, usageProblem] = [h("div.stack"), h("div"), h("div")];
  const period = select(PERIODS, { ariaLabel: "Period" });
  const showCards = onChange((models) => fill(cards, models.map(modelCard)));

  const showStatus = onChange((status) => {
    const { models } = status;
    fill(tiles, overview(status));
    load.show(models);
    replicas.show(models.flatMap(({ id, replicas }) => replicas.map((own) => ({ id, ...own }))));
    showCards(
      models.map(
        ({ running, failovers, first_token_seconds, inter_token_seconds, replicas, ...rest }) =>
          rest,
      ),
    );
  });

  async function refreshUsage(signal) {
    const since = period.value && Math.floor(Date.now() / 1000 - period.value);
    usage.show((await getJson("v1/usage", { params: { since }, signal })).data);
  }

  function enter(params, signal) {
    const refresh = async () => showStatus(await getJson("status", { signal }));
    poll(refresh, STATUS_SECONDS, problem, signal);
    let ofPeriod;
    period.onchange = () => {
      ofPeriod?.abort();
      ofPeriod = new AbortController();
      poll(refreshUsage, USAGE_SECONDS, usageProblem, AbortSignal.any([signal, ofPeriod.signal]));
    };
    period.onchange();
  }

  const section = (title, content, control) =>
    h("section.stack", h("header.row", h("h2", title), control), content);
  const element = h(
    "div.view.sheet",
    h("h1", "Status"),
    problem,
    tiles,
    section("Load", load.element),
    section("Replicas", replicas.element),
    section("Usage by key", [usageProblem, usage.element], period),
    section("Models", cards),
  );
  return { element, enter };
}
