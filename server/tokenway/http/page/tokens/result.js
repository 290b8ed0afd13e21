// What becomes of one request: its adjustments, its prompt and, if there is one, its reply.

import { getJson } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { withFields, write } from "../lib/json.js";
import { badge } from "../lib/widgets.js";
import { loadSequence, promptAndReply } from "./sequence.js";
import { tokenViewer } from "./viewer.js";

const ALTERNATIVES = 5;

export const render = (protocol, body, signal) =>
  getJson(`${protocol.path}/render`, { params: { explain: true }, body: write(body), signal });

export async function generate(protocol, body, signal) {
  const alternatives = body.get("top_logprobs") || ALTERNATIVES;
  const fields = { ...protocol.fields(alternatives), stream: false, stream_options: undefined };
  const asked = write(withFields(body, fields));
  return protocol.read(await getJson(protocol.path, { body: asked, signal }));
}

const areEqual = (a, b) => a.length === b.length && a.every((id, at) => id === b[at]);

const adjustmentList = (adjustments) =>
  h(
    "ul.notice.warn",
    { ariaLabel: "Adjustments" },
    adjustments.map(({ field, cause }) => h("li", h("code", field), " ", cause)),
  );

/** `rendered` is from `render`, and `reply` from `generate` or the playground. */
export async function resultOf(protocol, rendered, reply, signal) {
  const { model, adjustments, data } = rendered;
  const first = data?.[0] ?? rendered;
  const prompt = reply?.prompt ?? first.token_ids;
  // What can be replayed changes with time, so the spans may be those of another prompt.
  const own = areEqual(prompt, first.token_ids) ? first : {};
  const spans = {
    replayed: own.replayed_spans,
    cached: [[0, reply?.cached ?? 0]],
    diverged:
      own.replay_diverged_at == null ? [] : [[own.replay_diverged_at, own.replay_diverged_at + 1]],
  };
  const tokens = promptAndReply({ ...reply, model, prompt, spans });
  reply?.promptScores?.forEach((score, position) => score && tokens.scores.set(position, score));
  return [
    h(
      "div.row",
      badge(protocol.name),
      badge(model),
      badge(`${count(prompt.length, "token")} in the prompt`),
      reply && badge(`${count(reply.output.length, "token")} in the reply`),
      data && badge(`The first of ${count(data.length, "prompt")}`, "warn"),
      own.truncated_tokens > 0 && badge(`${count(own.truncated_tokens, "token")} cut`, "warn"),
      adjustments.length
        ? badge(count(adjustments.length, "adjustment"), "warn")
        : badge("Not adjusted", "good"),
    ),
    adjustments.length > 0 && adjustmentList(adjustments),
    tokenViewer(await loadSequence(tokens, signal)),
  ];
}
