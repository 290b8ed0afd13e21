// One recorded call: its facts, the place where it left its parent, and its tokens.

import { h } from "../lib/dom.js";
import { duration, number } from "../lib/format.js";
import { parseExactly, pretty } from "../lib/json.js";
import { Slot } from "../lib/states.js";
import { badge, codeBlock, disclosure, facts } from "../lib/widgets.js";
import { loadSequence, promptAndReply } from "../tokens/sequence.js";
import { range, tokenElement } from "../tokens/text.js";
import { tokenViewer } from "../tokens/viewer.js";
import { ask, read } from "./routes.js";

const [TOKENS_BEFORE, TOKENS_AFTER] = [12, 24];

function sequenceOf(call, divergedAt, signal) {
  const { forced, ...spans } = call.spans;
  const tokens = promptAndReply({
    model: call.spelled_by,
    prompt: call.prompt_token_ids,
    output: call.token_ids,
    scores: call.logprobs.map((logprob, at) => ({
      logprob,
      alternatives: call.top_logprobs?.[at] ?? [],
    })),
    forced: forced.flatMap(([start, end]) => range(start, end)),
    spans: { ...spans, diverged: divergedAt === null ? [] : [[divergedAt, divergedAt + 1]] },
  });
  return loadSequence(tokens, signal);
}

function headline({ parent, diverged_at: place }, own, parents) {
  if (place === parents.ids.length) {
    return `This prompt has every token of call ${parent}, which had other images or no output`;
  }
  return place < own.promptLength
    ? `This prompt stops matching call ${parent} at token ${number(place)}`
    : `This prompt ends at token ${number(place)}, where call ${parent} went on`;
}

/** The two calls' tokens around the place, side by side. */
function comparison(call, own, parents) {
  const place = call.diverged_at;

  function excerpt(title, sequence) {
    const end = Math.min(place + TOKENS_AFTER, sequence.ids.length);
    const tokens = (start, end) => range(start, end).map((at) => tokenElement(sequence, at));
    const text = [tokens(Math.max(0, place - TOKENS_BEFORE), place), h("mark", tokens(place, end))];
    return h("figure", h("figcaption", title), h("div.excerpt", text));
  }

  return h(
    "section.card.divergence",
    { ariaLabel: "Divergence" },
    h("h3", headline(call, own, parents)),
    excerpt(`Call ${call.parent}`, parents),
    excerpt(`Call ${call.index}`, own),
  );
}

async function tokensOf(name, call, signal) {
  const place = call.diverged_at;
  const own = await sequenceOf(call, place, signal);
  if (place === null) return tokenViewer(own);
  const parent = await read(name, `/calls/${call.parent}`, { signal });
  return [comparison(call, own, await sequenceOf(parent, place, signal)), tokenViewer(own, place)];
}

export async function callPanel(name, index, signal) {
  const text = await (await ask(name, `/calls/${index}`, { signal })).text();
  const call = JSON.parse(text);
  const { diverged_at: place, timings } = call;
  const tokens = new Slot(h("div.stack"));
  tokens.load((own) => tokensOf(name, call, AbortSignal.any([signal, own])));
  const asJson = (field) => () => codeBlock(pretty(parseExactly(text, "The call").get(field)));
  return [
    h(
      "header.row",
      h("h2", `Call ${call.index}`),
      call.aborted && badge("Aborted", "bad"),
      call.spelled_by === null && badge("Its tokenizer is not served, so these are ids", "warn"),
      call.adjusted.length > 0 && badge(`Adjusted: ${call.adjusted.join(", ")}`, "warn"),
      call.parent !== null && place === null && badge(`Extends call ${call.parent}`, "good"),
    ),
    facts({
      Route: call.route,
      Model: call.model,
      Adapter: call.adapter,
      Finish: call.finish_reason,
      "First token": duration(timings.first_token_seconds),
      Total: duration(timings.total_seconds),
      "Truncated tokens": call.truncated_tokens > 0 && number(call.truncated_tokens),
      "Request id": call.request_id,
    }),
    tokens.element,
    disclosure("Request", asJson("request")),
    disclosure("Sampling", asJson("sampling")),
  ];
}
