// What a trainer has attached to a session or a call, and which weights sampled it.

import { h } from "../lib/dom.js";
import { number, rounded } from "../lib/format.js";
import { write } from "../lib/json.js";

export const isRewarded = ({ reward, rewards }) =>
  reward !== null || Object.keys(rewards).length > 0;

export const namedRewards = ({ rewards }) =>
  Object.entries(rewards)
    .map(([name, value]) => `${name} ${rounded(value)}`)
    .join(" · ");

/** `pairs` are names with their texts. */
function chips(pairs) {
  const chip = ([name, text]) => h("li", h("span.muted", name), " ", h("span", text));
  return pairs.length > 0 && h("ul.chips", pairs.map(chip));
}

/** For `facts`. */
export const rewardFacts = ({ reward, rewards }) => ({
  Reward: reward !== null && rounded(reward),
  "Named rewards": chips(Object.entries(rewards).map(([name, value]) => [name, rounded(value)])),
});

/** `metadata` is as from `parseExactly`. A string is shown as it is, which is what search finds. */
export const metadataList = (metadata) =>
  chips([...metadata].map(([name, own]) => [name, typeof own === "string" ? own : write(own)]));

/** How many tokens each version sampled. Nothing, if no version is known. */
export function versionList(spans) {
  const versions = [...Map.groupBy(spans, (span) => span.version)].map(([version, own]) => {
    const tokens = own.reduce((sum, { start, end }) => sum + end - start, 0);
    return h("li", h("span", version ?? "unknown"), " ", h("span.muted", `× ${number(tokens)}`));
  });
  return spans.some((span) => span.version !== null) && h("ul.chips", versions);
}
