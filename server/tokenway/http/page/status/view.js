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

function health({ isStale, draining, models }) {
  if (isStale) return badge("Unknown", "bad");
  if (draining) return badge("Shutting down", "warn");
  const down = models.filter(({ problem }) => problem).length;
  return down ? badge(`${down} of ${models.length} models down`, "bad") : badge("Serving", "good");
}

function overview(status) {
  const { key } = status;
  return facts({
    Server: health(status),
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

/** `first` is the status that the page began with. */
export function statusView(first) {
  const [load, replicas, usage] = [loadTable(), replicaTable(), usageTable()];
  const tiles = h("div.tiles");
  const [cards, problem, usageProblem] = [h("div.stack"), h("div"), h("div")];
  const ofOneWorker = h("small", { hidden: true }, "“Running” counts one worker's requests.");
  const period = select(PERIODS, { ariaLabel: "Period" });
  const showCards = onChange((models) => fill(cards, models.map(modelCard)));

  const showStatus = onChange((status) => {
    const { models } = status;
    element.classList.toggle("stale", Boolean(status.isStale));
    fill(tiles, overview(status));
    load.show(models);
    ofOneWorker.hidden = status.workers === 1;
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

  let latest = first;
  async function refreshStatus(signal) {
    try {
      showStatus((latest = await getJson("status", { signal })));
    } catch (error) {
      if (!signal.aborted) showStatus({ ...latest, isStale: true });
      throw error;
    }
  }

  function enter(params, signal) {
    poll(refreshStatus, STATUS_SECONDS, problem, signal);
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
    section("Load", load.element, ofOneWorker),
    section("Replicas", replicas.element),
    section("Usage by key", [usageProblem, usage.element], period),
    section("Models", cards),
  );
  showStatus(first);
  return { element, enter };
}
