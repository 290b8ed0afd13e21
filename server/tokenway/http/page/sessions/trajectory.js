// One trajectory as a trainer gets it: the tokens under the loss mask are shown as sampled.

import { h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { badge, facts } from "../lib/widgets.js";
import { loadSequence } from "../tokens/sequence.js";
import { tokenViewer } from "../tokens/viewer.js";
import { differingSpans } from "./difference.js";
import { isRewarded, rewardFacts, versionList } from "./notes.js";
import { read } from "./routes.js";

export async function trajectoryPanel(name, index, signal, calls) {
  const page = await read(name, "/trajectories", { params: { cursor: index, limit: 1 }, signal });
  const [trajectory] = page.data;
  if (!trajectory) throw new Error("The session has no such trajectory.");
  const first = calls[trajectory.calls[0].index];
  if (!first) throw new Error("The session has changed. Refresh it to see this trajectory.");
  const { token_ids, loss_mask, logprobs, weight_versions } = trajectory;
  const trained = [...loss_mask.keys()].filter((position) => loss_mask[position]);
  const tokens = {
    model: first.spelled_by,
    ids: token_ids,
    scores: new Map(trained.map((at) => [at, { logprob: logprobs[at], alternatives: [] }])),
    spans: { sampled: trained.map((at) => [at, at + 1]), diverged: differingSpans(first) },
    weight_versions,
  };
  return [
    h(
      "header.row",
      h("h2", `Trajectory ${index}`),
      trajectory.aborted && badge("Aborted", "bad"),
      !isRewarded(trajectory) && badge("No reward"),
      badge(`${count(trained.length, "token")} to train on`, trained.length ? "good" : "warn"),
    ),
    facts({
      ...rewardFacts(trajectory),
      "Tokens by weights": versionList(weight_versions),
      Model: trajectory.model,
      Logprobs: trajectory.logprobs_mode,
    }),
    tokenViewer(await loadSequence(tokens, signal), trained[0] ?? 0),
  ];
}
