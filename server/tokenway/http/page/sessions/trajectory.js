// One trajectory as a trainer gets it: the tokens under the loss mask are shown as sampled.

import { h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { badge } from "../lib/widgets.js";
import { loadSequence } from "../tokens/sequence.js";
import { tokenViewer } from "../tokens/viewer.js";
import { allItems, read } from "./routes.js";

async function find(name, index, signal) {
  const getPage = (cursor) => read(name, "/trajectories", { params: { cursor, limit: 8 }, signal });
  for await (const trajectory of allItems(getPage)) {
    if (trajectory.index === index) return trajectory;
  }
  throw new Error("The session has no such trajectory.");
}

export async function trajectoryPanel(name, index, signal, calls) {
  const { token_ids, loss_mask, logprobs, diverged_at, aborted } = await find(name, index, signal);
  const trained = [...loss_mask.keys()].filter((position) => loss_mask[position]);
  const tokens = {
    model: calls.find((call) => call.trajectory === index).spelled_by,
    ids: token_ids,
    scores: new Map(trained.map((at) => [at, { logprob: logprobs[at], alternatives: [] }])),
    spans: {
      sampled: trained.map((at) => [at, at + 1]),
      diverged: diverged_at === null ? [] : [[diverged_at, diverged_at + 1]],
    },
  };
  return [
    h(
      "header.row",
      h("h2", `Trajectory ${index}`),
      aborted && badge("Aborted", "bad"),
      badge(`${count(trained.length, "token")} to train on`, "good"),
    ),
    tokenViewer(await loadSequence(tokens, signal), trained[0] ?? 0),
  ];
}
