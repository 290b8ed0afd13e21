// Where a call that starts a branch differs from the earlier one, as the server has found it.

import { h } from "../lib/dom.js";
import { number } from "../lib/format.js";
import { range, tokenElement } from "../tokens/text.js";

const [TOKENS_BEFORE, TOKENS_AFTER] = [12, 24];

export const differingSpans = ({ differs_at: at }) => (at === null ? [] : [[at, at + 1]]);

/** A few words, for a call that does not extend its parent. */
export function shortDifference({ parent, differs_in, differs_at }) {
  return {
    prompt: `Leaves call ${parent} at token ${number(differs_at)}`,
    output: `Leaves call ${parent} at token ${number(differs_at)}`,
    images: `As call ${parent}, with other images`,
    length: `As call ${parent}, to another length`,
    nothing: `The same tokens as call ${parent}`,
  }[differs_in];
}

function headline({ parent, differs_in, differs_at }, own, parents) {
  const [place, ends] = [number(differs_at), [own.ids.length, parents.ids.length]];
  const prompt =
    own.promptLength === parents.promptLength ? "The prompt is that" : "The prompt is a start";
  return {
    prompt: `This prompt stops matching call ${parent} at token ${place}`,
    output: `${prompt} of call ${parent}, and the reply first differs at token ${place}`,
    images: `This prompt matches the tokens of call ${parent}, but not its images`,
    length:
      ends[0] < ends[1]
        ? `No token differs. This call ends after ${number(ends[0])}, where call ${parent} went on`
        : `No token differs. Call ${parent} ended after ${number(ends[1])}, where this one goes on`,
    nothing: `No token differs from call ${parent}, in the prompt or in the reply`,
  }[differs_in];
}

/** The two calls' tokens around the place, side by side. */
export function comparison(call, own, parents) {
  const place = call.differs_at ?? Math.min(own.ids.length, parents.ids.length);

  function excerpt(title, sequence) {
    const end = Math.min(place + TOKENS_AFTER, sequence.ids.length);
    const tokens = (start, end) => range(start, end).map((at) => tokenElement(sequence, at));
    const text = [tokens(Math.max(0, place - TOKENS_BEFORE), place), h("mark", tokens(place, end))];
    return h("figure", h("figcaption", title), h("div.excerpt", text));
  }

  const hasPlace = !["images", "nothing"].includes(call.differs_in);
  return h(
    "section.card.divergence",
    { ariaLabel: "Divergence" },
    h("h3", headline(call, own, parents)),
    hasPlace && [excerpt(`Call ${call.parent}`, parents), excerpt(`Call ${call.index}`, own)],
  );
}
