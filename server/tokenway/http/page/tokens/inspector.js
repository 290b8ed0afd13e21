// All that is known of one token.

import { h } from "../lib/dom.js";
import { number, probability } from "../lib/format.js";
import { facts } from "../lib/widgets.js";

function alternative(sequence, [id, logprob], chosenId) {
  const line = h(
    id === chosenId ? "li.chosen" : "li",
    h("code", sequence.spell(id)),
    h("span", probability(logprob)),
    h("small", `id ${id}`),
    h("small", logprob.toFixed(3)),
  );
  line.style.setProperty("--share", `${100 * Math.exp(logprob)}%`);
  return line;
}

export function inspect(sequence, position) {
  const id = sequence.ids[position];
  const score = sequence.scores.get(position);
  const kinds = sequence.kindsAt(position);
  return [
    h("code.spelling", sequence.spell(id)),
    facts({
      Id: String(id),
      Position: number(position),
      Logprob: score?.logprob.toFixed(4),
      Probability: score && probability(score.logprob),
      "Weight version": sequence.versionAt(position),
    }),
    kinds.map(({ name, meaning }) => h("p.kind", h(`span.token.${name}`, name), meaning)),
    kinds.length === 0 && h("p.muted", "Ordinary text"),
    score?.alternatives.length === 0 &&
      h("small", "A call shows alternatives if it asked for ", h("code", "top_logprobs"), "."),
    score?.alternatives.length > 0 && [
      h("h3", "Alternatives"),
      h(
        "ol.alternatives",
        score.alternatives.map((pair) => alternative(sequence, pair, id)),
      ),
    ],
  ];
}
