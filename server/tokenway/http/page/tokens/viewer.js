// A sequence with its legend, its search and its inspector, and the keys that move through it.

import { fill, h, onceShown } from "../lib/dom.js";
import { count, number, probability } from "../lib/format.js";
import { button, copyButton } from "../lib/widgets.js";
import { inspect } from "./inspector.js";
import { KINDS } from "./sequence.js";
import { TokenText } from "./text.js";
import { UnlikelyTokens } from "./unlikely.js";

/** The start of the next line, or with a step of -1 that of this line or the one before. */
function lineStart({ texts }, from, step) {
  let position = from + step;
  while (position > 0 && position < texts.length && !texts[position - 1].includes("\n")) {
    position += step;
  }
  return position;
}

const MOVES = {
  ArrowLeft: (sequence, from) => from - 1,
  ArrowRight: (sequence, from) => from + 1,
  ArrowUp: (sequence, from) => lineStart(sequence, from, -1),
  ArrowDown: (sequence, from) => lineStart(sequence, from, 1),
  Home: () => 0,
  End: () => Infinity,
};
/** Through the least likely tokens. */
const STEPS = { n: 1, p: -1 };

function searchForm(find) {
  const hint = "Find text, or #position";
  const input = h("input", { type: "search", placeholder: hint, ariaLabel: hint, required: true });
  input.oninput = () => input.setCustomValidity("");
  function onsubmit(event) {
    event.preventDefault();
    input.setCustomValidity(find(input.value) ? "" : "It is not in these tokens.");
    input.reportValidity();
  }
  return h("form", { role: "search", onsubmit }, input);
}

/** It opens at `first`, which is the reply's start if there is a reply. */
export function tokenViewer(sequence, first = sequence.promptLength % sequence.ids.length) {
  const text = new TokenText(sequence);
  const inspector = h("aside.inspector", { ariaLabel: "Token", ariaLive: "polite" });
  const total = sequence.ids.length;
  const unlikely = sequence.scores.size > 0 && new UnlikelyTokens(sequence, select);
  let selected;

  function select(position) {
    selected = Math.max(0, Math.min(position, total - 1));
    text.select(selected);
    fill(inspector, inspect(sequence, selected));
    if (unlikely) unlikely.mark(selected);
  }

  function find(wanted) {
    const digits = wanted.match(/^#(\d[\d,]*)$/)?.[1].replaceAll(",", "");
    const position = digits ? Number(digits) : sequence.find(wanted, selected);
    if (position < total) select(position);
    return position < total;
  }

  function legendEntry(kind) {
    const own = sequence.countOf(kind);
    const label = [h(`span.token.${kind.name}`, kind.name), number(own)];
    const entry = button(label, () => select(sequence.nextRun(kind, selected)), "quiet");
    return own > 0 && Object.assign(entry, { title: `${kind.meaning}. Go to the next.` });
  }

  Object.assign(text.element, {
    onclick: ({ target }) => target.dataset.position && select(Number(target.dataset.position)),
    // The inspector stays with the selection: text also moves under a pointer that rests.
    onpointerover({ target }) {
      if (!target.dataset.position) return;
      const position = Number(target.dataset.position);
      const score = sequence.scores.get(position);
      const chance = score ? ` · ${probability(score.logprob)}` : "";
      target.title = `id ${sequence.ids[position]}${chance}`;
    },
    onkeydown(event) {
      if (event.altKey || event.metaKey) return;
      if (MOVES[event.key]) select(MOVES[event.key](sequence, selected));
      else if (unlikely && STEPS[event.key] && !event.ctrlKey) unlikely.step(STEPS[event.key]);
      else return;
      event.preventDefault();
    },
  });

  onceShown(text.element, () => select(selected));
  select(first);

  return h(
    "section.viewer.card",
    h(
      "header.row",
      h("strong", count(total, "token")),
      h("div.row.legend", KINDS.map(legendEntry)),
      h(
        "div.tools",
        searchForm(find),
        copyButton("Copy ids", () => JSON.stringify(sequence.ids)),
      ),
    ),
    unlikely && unlikely.element,
    h("div.panes", text.element, inspector),
  );
}
