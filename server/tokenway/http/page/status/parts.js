// The tables and cards of the Status view.

import { h } from "../lib/dom.js";
import { duration, number } from "../lib/format.js";
import { badge, facts, table } from "../lib/widgets.js";

const figure = (name, field, format = number) => ({
  name,
  cell: (row) => format(row[field]),
  numeric: true,
});

export const loadTable = () =>
  table(
    "Load",
    [
      { name: "Model", cell: ({ id }) => id },
      {
        name: "State",
        cell: ({ problem }) => (problem ? badge("Down", "bad") : badge("Ready", "good")),
      },
      figure("Running", "running"),
      figure("First token, mean", "first_token_seconds", duration),
      figure("Between tokens, mean", "inter_token_seconds", duration),
      figure("Failovers", "failovers"),
    ],
    "This key may use no model.",
  );

export const replicaTable = () =>
  table(
    "Replicas",
    [
      { name: "Replica", cell: ({ url }) => h("code", url) },
      { name: "Model", cell: ({ id }) => id },
      {
        name: "State",
        cell: ({ healthy }) => (healthy ? badge("Healthy", "good") : badge("Out", "bad")),
      },
      figure("Running", "running"),
    ],
    "No model runs on replicas.",
  );

export const usageTable = () =>
  table(
    "Usage by key",
    [
      { name: "Key", cell: ({ key }) => key },
      { name: "Model", cell: ({ model }) => model },
      figure("Requests", "requests"),
      figure("Input tokens", "input_tokens"),
      figure("Cached", "cached_tokens"),
      figure("Output tokens", "output_tokens"),
    ],
    "No request has ended in this period.",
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
