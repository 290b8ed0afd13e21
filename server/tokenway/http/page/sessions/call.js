// One recorded call: its facts, the place where it left its parent, and its tokens.

import { h } from "../lib/dom.js";
import { duration, number } from "../lib/format.js";
import { pretty } from "../lib/json.js";
import { Slot } from "../lib/states.js";
import { badge, codeBlock, disclosure, facts } from "../lib/widgets.js";
import { loadSequence, promptAndReply } from "../tokens/sequence.js";
import { range } from "../tokens/text.js";
import { tokenViewer } from "../tokens/viewer.js";
import { comparison, differingSpans } from "./difference.js";
import { rewardFacts, versionList } from "./notes.js";
import { read } from "./routes.js";

function sequenceOf(call, diverged, signal) {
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
    spans: { ...spans, diverged },
    weight_versions: call.weight_versions,
  });
  return loadSequence(tokens, signal);
}

async function tokensOf(name, call, signal) {
  const diverged = differingSpans(call);
  const own = await sequenceOf(call, diverged, signal);
  if (call.differs_in === null) return tokenViewer(own);
  const parent = await read(name, `/calls/${call.parent}`, { signal });
  return [
    comparison(call, own, await sequenceOf(parent, diverged, signal)),
    tokenViewer(own, call.differs_at ?? undefined),
  ];
}

export async function callPanel(name, index, signal) {
  const call = await read(name, `/calls/${index}`, { signal });
  const tokens = new Slot(h("div.stack"));
  tokens.load((own) => tokensOf(name, call, AbortSignal.any([signal, own])));
  const asJson = (field) => () => codeBlock(pretty(call.exactly(field)));
  const isExtension = call.parent !== null && call.differs_in === null;
  return [
    h(
      "header.row",
      h("h2", `Call ${call.index}`),
      call.aborted && badge("Aborted", "bad"),
      call.spelled_by === null && badge("Its tokenizer is not served, so these are ids", "warn"),
      call.adjusted.length > 0 && badge(`Adjusted: ${call.adjusted.join(", ")}`, "warn"),
      call.malformed?.length > 0 && badge(`Malformed: ${call.malformed.join(", ")}`, "warn"),
      isExtension && badge(`Extends call ${call.parent}`, "good"),
    ),
    call.invalid && h("p.notice.bad", call.invalid),
    facts({
      ...rewardFacts(call),
      "Tokens by weights": versionList(call.weight_versions),
      Route: call.route,
      Model: call.model,
      Adapter: call.adapter,
      Finish: call.finish_reason,
      "First token": duration(call.timings.first_token_seconds),
      Total: duration(call.timings.total_seconds),
      "Truncated tokens": call.truncated_tokens > 0 && number(call.truncated_tokens),
      "Request id": call.request_id,
    }),
    tokens.element,
    disclosure("Request", asJson("request")),
    disclosure("Sampling", asJson("sampling")),
  ];
}
