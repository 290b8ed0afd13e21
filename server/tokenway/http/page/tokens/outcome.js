// What became of one request, as plain data that can be kept: the server's explanation of it,
// its `prompt` with the `spans` in it, and the `reply`, if one was generated.

import { getJson } from "../lib/api.js";
import { write } from "../lib/json.js";
import { askingForTokens, PROTOCOLS } from "./protocols.js";

/** `request` is a Map. Without a `protocol`, the server recognises it. */
export async function explain(request, protocol, signal) {
  const options = { params: { protocol }, body: write(request), signal };
  const { data, token_ids, ...explanation } = await getJson("explain", options);
  const diverged = explanation.replay_diverged_at;
  return {
    ...explanation,
    time: Date.now() / 1000,
    prompts: data?.length ?? 1,
    prompt: data?.[0].token_ids ?? token_ids,
    spans: {
      replayed: explanation.replayed_spans ?? [],
      diverged: diverged == null ? [] : [[diverged, diverged + 1]],
    },
  };
}

/**
 * Gives it the prompt that the engine had. That may have an image's tokens, or other replayed
 * turns, so the spans hold only as far as the two prompts agree.
 */
export function withPrompt(outcome, prompt) {
  const differing = outcome.prompt.findIndex((id, at) => id !== prompt[at]);
  const holds = ([, end]) => differing < 0 || end <= differing;
  const spans = Object.entries(outcome.spans).map(([kind, runs]) => [kind, runs.filter(holds)]);
  return { ...outcome, prompt, spans: Object.fromEntries(spans) };
}

export async function generate(request, outcome, signal) {
  const { path, read } = PROTOCOLS[outcome.protocol];
  const { body, changed } = askingForTokens(request, outcome, { stream: false });
  const { prompt, ...reply } = read(await getJson(path, { body: write(body), signal }));
  return { ...withPrompt(outcome, prompt), reply, changed };
}
