// A reply as a turn, and the stream that fills it in.

import { eventsOf, request } from "../lib/api.js";
import { write } from "../lib/json.js";
import { newId, RANKS, Shelf } from "../lib/kept.js";
import { explain, withPrompt } from "../tokens/outcome.js";
import {
  askingForTokens,
  endingOf,
  promptScoresOf,
  PROTOCOLS,
  scoresOf,
  sizesOf,
} from "../tokens/protocols.js";

/** By a reply's id, the `settings` of its request, and its `outcome` for the Tokens view. */
export const tokenShelf = new Shelf("playground.tokens", RANKS.received, "The tokens of a reply");

// A browser may end the page's requests before it ends the page, which is no failure of the server.
const LEAVING_MS = 5000;
let leftAt = -Infinity;
addEventListener("beforeunload", () => (leftAt = performance.now()));

/** Its `state` becomes `ended`, `stopped`, `failed`, or by a reload `interrupted`. */
export const newReply = (model) => ({
  role: "assistant",
  id: newId(),
  state: "running",
  model,
  reasoning: "",
  content: "",
  /** Each has its `id`, `name` and `text`, and the `result` that is being typed for it. */
  calls: [],
  warnings: [],
  adjustments: [],
});

function addText(reply, delta) {
  reply.reasoning += delta.reasoning_content ?? "";
  reply.content += delta.content ?? "";
  const older = delta.function_call && [{ index: 0, id: "call_0", function: delta.function_call }];
  for (const { index, id, function: called, custom } of delta.tool_calls ?? older ?? []) {
    const { name, arguments: text, input } = called ?? custom;
    reply.calls[index] ??= { id, name, isCustom: !called, text: "", result: "" };
    reply.calls[index].text += text ?? input ?? "";
  }
}

function addTokens(tokens, choice) {
  for (const id of choice.token_ids ?? []) tokens.output.push(id);
  for (const score of scoresOf(choice.logprobs)) tokens.scores.push(score);
  if (choice.finish_reason) {
    Object.assign(tokens, endingOf(choice), { isCutOff: choice.finish_reason === "length" });
  }
}

async function receive(reply, { body, settings }, signal, onChunk) {
  // The server says here why it adjusts or cuts. A reply only names the fields.
  let outcome = await explain(body, "chat", signal);
  const { model, warnings, adjustments } = outcome;
  Object.assign(reply, { model, warnings, adjustments });
  tokenShelf.put({ settings, outcome }, reply.id);
  if (outcome.overflow) throw new Error(outcome.overflow);

  const delivery = { stream: true, stream_options: { include_usage: true } };
  const asked = write(askingForTokens(body, outcome, delivery).body);
  const start = performance.now();
  const response = await request(PROTOCOLS.chat.path, { body: asked, signal });
  const tokens = { output: [], scores: [] };
  for await (const { choices, usage, prompt_token_ids, prompt_logprobs } of eventsOf(response)) {
    signal.throwIfAborted();
    if (prompt_token_ids) outcome = withPrompt(outcome, prompt_token_ids);
    tokens.promptScores ??= promptScoresOf(prompt_logprobs, outcome.prompt);
    for (const choice of choices) {
      addText(reply, choice.delta);
      addTokens(tokens, choice);
    }
    reply.seconds = (performance.now() - start) / 1000;
    if (tokens.output.length) reply.firstTokenSeconds ??= reply.seconds;
    if (usage) {
      Object.assign(tokens, sizesOf(usage));
      reply.sizes = { input: usage.prompt_tokens, output: usage.completion_tokens };
    }
    Object.assign(reply, { isCutOff: tokens.isCutOff, malformed: tokens.malformed });
    tokenShelf.put({ settings, outcome: { ...outcome, reply: tokens } }, reply.id);
    onChunk();
  }
}

/** `asked` has the request's `body` and `settings`. It never throws. Who aborts sets the state. */
export async function stream(reply, asked, signal, onChunk) {
  try {
    await receive(reply, asked, signal, onChunk);
    if (!signal.aborted) reply.state = "ended";
  } catch (error) {
    if (signal.aborted) return;
    if (performance.now() - leftAt < LEAVING_MS) reply.state = "interrupted";
    else Object.assign(reply, { state: "failed", error: error.message });
  }
}
