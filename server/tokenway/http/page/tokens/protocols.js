// How each protocol is recognised, is asked for a reply's tokens, and gives them.

const WITH_IDS = { return_token_ids: true, return_tokens_as_token_ids: true };
const idOf = (label) => Number(label.slice("token_id:".length));

export const tokenFields = (alternatives) => ({
  ...WITH_IDS,
  logprobs: true,
  top_logprobs: alternatives,
});

export const scoresOf = (logprobs) =>
  (logprobs?.content ?? []).map(({ logprob, top_logprobs }) => ({
    logprob,
    alternatives: top_logprobs.map((other) => [idOf(other.token), other.logprob]),
  }));

const likeliestFirst = (pairs) => pairs.sort((a, b) => b[1] - a[1]);

/** `holder` is the reply or its choice, which has the fields that all protocols share. */
const tokensOf = (holder, fields) => ({
  prompt: holder.prompt_token_ids,
  output: holder.token_ids,
  forced: holder.forced_token_indices,
  scores: scoresOf(holder.logprobs),
  promptScores: holder.prompt_logprobs?.map((row, at) =>
    promptScore(row, holder.prompt_token_ids[at]),
  ),
  ...fields,
});

function promptScore(row, id) {
  const pairs = Object.entries(row ?? {}).map(([other, entry]) => [Number(other), entry.logprob]);
  return row && { logprob: row[id].logprob, alternatives: likeliestFirst(pairs) };
}

export const PROTOCOLS = {
  chat: {
    name: "Chat completions",
    path: "v1/chat/completions",
    fields: (alternatives) => ({ ...tokenFields(alternatives), n: 1 }),
    read: ({ choices: [choice], ...reply }) =>
      tokensOf(
        { ...reply, ...choice },
        { cached: reply.usage.prompt_tokens_details.cached_tokens },
      ),
  },
  responses: {
    name: "Responses",
    path: "v1/responses",
    fields: (alternatives) => ({ ...tokenFields(alternatives), store: false }),
    read: (reply) => tokensOf(reply, { cached: reply.usage.input_tokens_details.cached_tokens }),
  },
  messages: {
    name: "Messages",
    path: "v1/messages",
    fields: tokenFields,
    read: (reply) => tokensOf(reply, { cached: reply.usage.cache_read_input_tokens }),
  },
  completions: {
    name: "Text completions",
    path: "v1/completions",
    fields: (alternatives) => ({ ...WITH_IDS, logprobs: alternatives, echo: false, n: 1 }),
    read: ({ choices: [choice], usage }) =>
      tokensOf(choice, {
        cached: usage.prompt_tokens_details.cached_tokens,
        scores: choice.logprobs.token_logprobs.map((logprob, at) => {
          const others = Object.entries(choice.logprobs.top_logprobs[at]);
          const pairs = others.map(([label, own]) => [idOf(label), own]);
          return { logprob, alternatives: likeliestFirst(pairs) };
        }),
      }),
  },
};

const mapsIn = (value) => (Array.isArray(value) ? value.filter((item) => item instanceof Map) : []);

/** `body` is a Map. A request that both chat and Messages take gives the same prompt on either. */
export function recognise(body) {
  if (body.has("input") || body.has("previous_response_id")) return PROTOCOLS.responses;
  if (body.has("prompt")) return PROTOCOLS.completions;
  const blocks = mapsIn(body.get("messages")).flatMap((message) => mapsIn(message.get("content")));
  const isAnthropics =
    ["system", "stop_sequences", "output_config"].some((name) => body.has(name)) ||
    mapsIn(body.get("tools")).some((tool) => tool.has("input_schema")) ||
    blocks.some((block) => block.has("source") || /^tool_(use|result)$/.test(block.get("type")));
  return isAnthropics ? PROTOCOLS.messages : PROTOCOLS.chat;
}
