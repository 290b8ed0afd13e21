// The choice of a model that generates text, among those that the key may use.

import { fill, h } from "./dom.js";

export const generatingModels = (status) =>
  status.models.filter(({ purpose }) => purpose === "generate").map(({ id }) => id);

export class ModelSelect {
  element = h("select");
  #unset;
  #ids = [];

  /** `unset` labels a first option that names no model, if there is to be one. */
  constructor(status, chosen = "", unset = null) {
    this.#unset = unset;
    this.#ids = generatingModels(status);
    this.choose(chosen);
  }

  update(status) {
    const ids = generatingModels(status);
    if (JSON.stringify(ids) === JSON.stringify(this.#ids)) return; // The list may be open.
    this.#ids = ids;
    this.choose(this.element.value);
  }

  /** One that is no longer served stays chosen and says so, lest another answer in its place. */
  choose(chosen) {
    fill(
      this.element,
      this.#unset && new Option(this.#unset, ""),
      this.#ids.map((id) => new Option(id, id)),
      chosen !== "" && !this.#ids.includes(chosen) && new Option(`${chosen} (not served)`, chosen),
    );
    if (chosen !== "") this.element.value = chosen;
  }
}
