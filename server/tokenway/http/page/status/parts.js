// The tiles, tables and cards of the Status view.

import { h } from "../lib/dom.js";
import { duration, number } from "../lib/format.js";
import { clipped, figure, table } from "../lib/table.js";
import { badge, facts } from "../lib/widgets.js";

const STATES = {
  serving: ["Serving", "good"],
  degraded: ["Degraded", "warn"],
  paused: ["Paused", "warn"],
  failing: ["Failing", "bad"],
};

const amount = (name, field, format = number) => figure(name, (row) => format(row[field]));
const named = (name, field) => ({ name, cell: (row) => row[field] && clipped("span", row[field]) });
const withCause = (state, cause) => [state, cause && h("small.cause", cause)];

/** A state that may be over is not shown as one. */
const unknown = () => badge("Unknown");

function serverState({ draining, state }) {
  return draining ? badge("Shutting down", "warn") : badge(...STATES[state]);
}

function modelState({ problem, paused, replicas }) {
  if (problem) return badge("Down", "bad");
  if (paused) return withCause(badge("Paused", "warn"), "Requests wait until it is resumed.");
  if (paused === null) return withCause(badge("Busy", "warn"), "The engine is slow to answer.");
  const ready = replicas.filter((replica) => replica.healthy && !replica.paused).length;
  if (ready === replicas.length) return badge("Ready", "good");
  return withCause(badge("Ready", "warn"), `On ${ready} of ${replicas.length} replicas.`);
}

function replicaState({ problem, paused }) {
  if (problem) return withCause(badge("Out", "bad"), problem);
  return paused ? badge("Paused", "warn") : badge("Healthy", "good");
}

const state = (describe) => ({
  name: "State",
  cell: (row) => (row.isStale ? unknown() : describe(row)),
});

export function tiles(status, isStale) {
  const { key } = status;
  const store = status.store_up ? badge("Up", "good") : badge("Down", "bad");
  return facts({
    Server: isStale ? unknown() : serverState(status),
    Store: isStale ? unknown() : store,
    "Requests in flight": `${number(status.requests_in_flight)} of ${number(status.max_concurrent_requests)}`,
    Workers: number(status.workers),
    Recording: status.record,
    Version: status.version,
    "Your requests a minute": key.requests_per_minute && number(key.requests_per_minute),
    "Your tokens a minute": key.tokens_per_minute && number(key.tokens_per_minute),
    "Your tokens a day": key.tokens_per_day && number(key.tokens_per_day),
  });
}

export const loadTable = () =>
  table(
    "Load",
    [
      named("Model", "id"),
      state(modelState),
      amount("Running", "running"),
      amount("First token, mean", "first_token_seconds", duration),
      amount("Between tokens, mean", "inter_token_seconds", duration),
      amount("Failovers", "failovers"),
    ],
    { whenEmpty: "This key may use no model." },
  );

export const replicaTable = () =>
  table(
    "Replicas",
    [
      { name: "Replica", cell: ({ url }) => clipped("code", url) },
      named("Model", "id"),
      state(replicaState),
      named("Weights", "weight_version"),
      amount("Running", "running"),
    ],
    { whenEmpty: "No model runs on replicas." },
  );

export const usageTable = () =>
  table(
    "Usage by key",
    [
      named("Key", "key"),
      named("Model", "model"),
      amount("Requests", "requests"),
      amount("Input tokens", "input_tokens"),
      amount("Cached", "cached_tokens"),
      amount("Output tokens", "output_tokens"),
    ],
    { whenEmpty: "No request has ended in this period." },
  );

export const modelCard = (model) =>
  h(
    "article.card.model",
    { ariaLabel: model.id },
    h(
      "header.row",
      h("h3", model.id),
      model.parent && badge(`Adapter of ${model.parent}`),
      model.strict && badge("Strict"),
    ),
    model.problem && h("p.notice.bad", model.problem),
    model.warnings.map((warning) => h("p.notice.warn", warning)),
    facts({
      source: model.root,
      "also called": model.aliases.join(", ") || null,
      context: model.max_model_len && `${number(model.max_model_len)} tokens`,
      ...model.detected,
    }),
  );
