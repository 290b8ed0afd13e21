// A sequence as running text. Only blocks near the viewport get an element for each token. The
// others are one text node, which takes the same room and which the browser can still search.

import { fill, h } from "../lib/dom.js";

const BLOCK_TOKENS = 400;

/** At this logprob, one in ten million, a token has the full colour. */
const DEEPEST = -16;
const THICKEST_BAR = 5;

/** The colour deepens with the logprob, and a bar gains a pixel for each factor of ten. */
export function shaded(element, logprob) {
  const decades = Math.floor(-logprob / Math.LN10 + 1e-9);
  element.classList.add("scored");
  // With the root, likely tokens differ too, and they are the most.
  element.style.setProperty("--surprise", Math.sqrt(Math.max(0, Math.min(1, logprob / DEEPEST))));
  element.style.setProperty("--bar", `${Math.max(0, Math.min(decades, THICKEST_BAR))}px`);
  return element;
}

export function tokenElement(sequence, position) {
  const element = h("span.token", sequence.label(position));
  element.classList.add(...sequence.kindsAt(position).map((kind) => kind.name));
  element.dataset.position = position;
  const score = sequence.scores.get(position);
  return score ? shaded(element, score.logprob) : element;
}

export const range = (start, end) => Array.from({ length: end - start }, (_, at) => start + at);

/** A block ends with a line where it can, and always with the prompt. */
function* blockRanges({ texts, promptLength }) {
  let start = 0;
  for (let end = 1; end <= texts.length; end++) {
    const isFull = end - start >= BLOCK_TOKENS * (texts[end - 1].endsWith("\n") ? 1 : 3);
    if (isFull || end === promptLength || end === texts.length) {
      yield [start, end];
      start = end;
    }
  }
}

export class TokenText {
  #sequence;
  #blocks = new Map();
  #selected = -1;

  constructor(sequence) {
    this.#sequence = sequence;
    this.element = h("div.token-text", { tabIndex: 0, role: "group", ariaLabel: "Tokens" });
    const nearness = new IntersectionObserver(
      (changes) => {
        for (const { target, isIntersecting } of changes) this.#draw(target, isIntersecting);
      },
      { root: this.element, rootMargin: "100% 0px" },
    );
    for (const [start, end] of blockRanges(sequence)) {
      const block = h("div.block");
      if (start === sequence.promptLength) this.element.append(h("div.divider", "Reply"));
      this.element.append(block);
      this.#blocks.set(block, { start, end });
      this.#draw(block, false);
      nearness.observe(block);
    }
  }

  #draw(block, isNear) {
    const state = this.#blocks.get(block);
    if (block.hasChildNodes() && block.classList.contains("near") === isNear) return;
    block.classList.toggle("near", isNear);
    const positions = range(state.start, state.end);
    if (isNear) {
      fill(
        block,
        positions.map((position) => tokenElement(this.#sequence, position)),
      );
      block.children[this.#selected - state.start]?.classList.add("selected");
    } else {
      block.textContent = positions.map(this.#sequence.label).join("");
    }
  }

  /** Marks a token and scrolls to it. The page around the text stays where it is. */
  select(position) {
    this.element.querySelector(".selected")?.classList.remove("selected");
    this.#selected = position;
    const blocks = [...this.#blocks];
    const place = blocks.findIndex(([, { end }]) => position < end);
    // A block that was never near has a guessed height, and its real one would push the token away.
    for (const [near] of blocks.slice(Math.max(0, place - 2), place + 1)) this.#draw(near, true);
    const [block, { start }] = blocks[place];
    const token = block.children[position - start];
    token.classList.add("selected");
    const [own, frame] = [token, this.element].map((element) => element.getBoundingClientRect());
    if (own.top < frame.top || own.bottom > frame.bottom) {
      this.element.scrollTop += own.top - frame.top - frame.height / 3;
    }
  }
}
