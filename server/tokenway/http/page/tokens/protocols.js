// How each protocol is asked for a reply's tokens, and how it gives them.

import { withFields } from "../lib/json.js";

const ALTERNATIVES = 5;
const WITH_IDS = { return_token_ids: true, return_tokens_as_token_ids: true };

const idOf = (label) => Number(label.slice("token_id:".length));
/** An engine has no more digits, and the rest would only take room in the tab's storage. */
const short = (logprob) => Number(logprob.toPrecision(7));

const score = (logprob, pairs) => ({
  logprob: short(logprob),
  alternatives: pairs.map(([id, own]) => [id, short(own)]).sort((a, b) => b[1] - a[1]),
});

export const scoresOf = (logprobs) =>
  (logprobs?.content ?? []).map(({ logprob, top_logprobs }) =>
    score(
      logprob,
      top_logprobs.map((other) => [idOf(other.token), other.logprob]),
    ),
  );

export const promptScoresOf = (rows, ids) =>
  rows?.map((row, at) => {
    const pairs = Object.entries(row ?? {}).map(([id, entry]) => [Number(id), entry.logprob]);
    return row && score(row[ids[at]].logprob, pairs);
  });

/** What a reply has by the same names in every protocol. `holder` is it, or its choice. */
export const endingOf = (holder) => ({
  forced: holder.forced_token_indices,
  weight_versions: holder.weight_versions,
  malformed: holder.malformed,
});

const tokensOf = (holder) => ({
  ...endingOf(holder),
  prompt: holder.prompt_token_ids,
  output: holder.token_ids,
  scores: scoresOf(holder.logprobs),
  promptScores: promptScoresOf(holder.prompt_logprobs, holder.prompt_token_ids),
});

export const sizesOf = (usage) => ({
  promptSize: usage.prompt_tokens,
  cached: usage.prompt_tokens_details.cached_tokens,
});

function readCompletion({ choices, usage }) {
  const [choice] = choices;
  const { token_logprobs, top_logprobs } = choice.logprobs;
  const scores = token_logprobs.map((logprob, at) => {
    const pairs = Object.entries(top_logprobs[at] ?? {}).map(([label, own]) => [idOf(label), own]);
    return logprob === null ? null : score(logprob, pairs);
  });
  const echoed = scores.splice(0, scores.length - choice.token_ids.length);
  return {
    ...tokensOf(choice),
    ...(choices.length === 1 && sizesOf(usage)), // It is the sum over all prompts.
    ...(echoed.length > 0 && { promptScores: echoed }),
    scores,
    isCutOff: choice.finish_reason === "length",
  };
}

/** Some engines are slower with logprobs, so a request can refuse them. */
const withLogprobs = (body, alternatives) =>
  body.get("logprobs") === false ? {} : { logprobs: true, top_logprobs: alternatives };

/**
 * The page sets the fields that it `needs`, whatever the request has, and those that it `wishes`
 * where the request has none.
 */
export const PROTOCOLS = {
  chat: {
    name: "Chat completions",
    path: "v1/chat/completions",
    needs: () => ({ n: 1 }),
    wishes: withLogprobs,
    read: ({ choices: [choice], ...reply }) => ({
      ...tokensOf({ ...reply, ...choice }),
      ...sizesOf(reply.usage),
      isCutOff: choice.finish_reason === "length",
    }),
  },
  responses: {
    name: "Responses",
    path: "v1/responses",
    wishes: (body, alternatives) => ({ ...withLogprobs(body, alternatives), store: false }),
    read: (reply) => ({
      ...tokensOf(reply),
      promptSize: reply.usage.input_tokens,
      cached: reply.usage.input_tokens_details.cached_tokens,
      isCutOff: reply.status === "incomplete",
    }),
  },
  messages: {
    name: "Messages",
    path: "v1/messages",
    wishes: withLogprobs,
    read: (reply) => ({
      ...tokensOf(reply),
      promptSize: reply.usage.input_tokens + reply.usage.cache_read_input_tokens,
      cached: reply.usage.cache_read_input_tokens,
      isCutOff: ["max_tokens", "model_context_window_exceeded"].includes(reply.stop_reason),
    }),
  },
  completions: {
    name: "Text completions",
    path: "v1/completions",
    // Beside `echo`, the page's own `logprobs` would score the prompt, which forbids truncation.
    needs: (body) => ({ n: 1, ...(body.get("logprobs") == null && { echo: false }) }),
    wishes: (body, alternatives) => ({ logprobs: alternatives }),
    read: readCompletion,
  },
};

/**
 * The `body` that brings the tokens of a request, given what the server has explained of it.
 * `changed` has the request's own fields that had to give way, as pairs with their new values.
 */
export function askingForTokens(request, { protocol, max_logprobs }, delivery) {
  const { needs, wishes } = PROTOCOLS[protocol];
  const alternatives = max_logprobs < 0 ? ALTERNATIVES : Math.min(ALTERNATIVES, max_logprobs);
  const isSet = (name) => request.get(name) != null;
  const wished = Object.entries(wishes(request, alternatives)).filter(([name]) => !isSet(name));
  const needed = { ...WITH_IDS, ...needs?.(request), ...delivery };
  return {
    body: withFields(request, { ...Object.fromEntries(wished), ...needed }),
    changed: Object.entries(needed).filter(
      ([name, value]) => isSet(name) && request.get(name) !== value,
    ),
  };
}
