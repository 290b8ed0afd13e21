// A sequence's tokens from the least likely on, to step through, and the key to their colours.

import { fill, h } from "../lib/dom.js";
import { number, probability } from "../lib/format.js";
import { button } from "../lib/widgets.js";
import { shaded } from "./text.js";

const LISTED = 5;

const scale = () =>
  h(
    "div.scale",
    { role: "img", ariaLabel: "The less likely a token, the redder it is and the thicker its bar" },
    [100, 10, 1, 0.1, 0.01].map((percent) =>
      shaded(h("span.token", `${percent}%`), Math.log(percent / 100)),
    ),
  );

export class UnlikelyTokens {
  #sequence;
  #select;
  #positions;
  /** In `#positions`. It is -1 before the first step. */
  #place = -1;
  #firstListed = 0;
  #list = h("ol");
  #progress = h("span");

  /** `select(position)` goes to a token. */
  constructor(sequence, select) {
    this.#sequence = sequence;
    this.#select = select;
    this.#positions = sequence.leastLikely();
    const arrow = (sign, name, key, by) =>
      Object.assign(
        button(sign, () => this.step(by), "quiet"),
        { ariaLabel: `${name} unlikely token`, title: `${name} unlikely token (${key})` },
      );
    const [back, on] = [arrow("‹", "Previous", "p", -1), arrow("›", "Next", "n", 1)];
    this.element = h(
      "div.unlikely",
      { role: "group", ariaLabel: "Least likely" },
      h("span", "Least likely"),
      h("span.pager", back, this.#progress, on),
      this.#list,
      scale(),
    );
    this.#listFrom(0);
  }

  step(by) {
    this.#go(Math.max(0, Math.min(this.#place + by, this.#positions.length - 1)));
  }

  /** The selection may move away. The next step then goes on from the last one. */
  mark(selected) {
    const isThere = this.#positions[this.#place] === selected;
    const total = number(this.#positions.length);
    this.#progress.textContent = isThere ? `${number(this.#place + 1)} of ${total}` : total;
    for (const [at, entry] of this.#list.querySelectorAll("button").entries()) {
      entry.ariaCurrent = this.#positions[this.#firstListed + at] === selected || null;
    }
  }

  #go(place) {
    this.#place = place;
    const first = place - (place % LISTED);
    if (first !== this.#firstListed) this.#listFrom(first);
    this.#select(this.#positions[place]);
    const { offsetLeft, offsetWidth } = this.#list.children[place - first];
    this.#list.scrollLeft = offsetLeft + offsetWidth - this.#list.clientWidth;
  }

  #listFrom(first) {
    this.#firstListed = first;
    const entries = this.#positions.slice(first, first + LISTED).map((position, at) => {
      const { logprob } = this.#sequence.scores.get(position);
      const spelling = this.#sequence.spell(this.#sequence.ids[position]);
      const label = [shaded(h("code.token", spelling), logprob), probability(logprob)];
      return h(
        "li",
        button(label, () => this.#go(first + at), "quiet"),
      );
    });
    fill(this.#list, entries);
  }
}
