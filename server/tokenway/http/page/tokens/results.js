// The results that the Tokens view can show. One is what was `asked`, with its `outcome`.

import { keep, keepSoon, RANKS, recall, Shelf } from "../lib/kept.js";

/** One that `isGenerated` stays until it is discarded. Any other gives way to the next. */
export class Results {
  #shelf = new Shelf("tokens.result", RANKS.received, "A reply in Tokens");
  #ids = (recall("tokens.results") ?? []).filter((id) => this.#shelf.get(id) !== null);
  #spare = recall("tokens.spare");

  constructor() {
    keep(() => [
      { name: "tokens.results", value: [...this.#ids], label: this.#shelf.label },
      { name: "tokens.spare", value: this.#spare, rank: RANKS.spare },
      ...this.#shelf.entries(this.#ids.toReversed()),
    ]);
  }

  get all() {
    return this.#ids.map((id) => this.#shelf.get(id)).concat(this.#spare ?? []);
  }

  add(result) {
    this.#spare = result.isGenerated ? null : result;
    if (result.isGenerated) this.#ids.push(this.#shelf.put(result));
    keepSoon();
  }

  discard(result) {
    this.#ids = this.#ids.filter((id) => this.#shelf.get(id) !== result);
    keepSoon();
  }
}
