// What a part of the page shows while it is empty, loading or has failed.

import { fill, h } from "./dom.js";
import { button, withCode } from "./widgets.js";

export const empty = (title, ...text) => h("div.state", h("h2", title), h("p", text));

export const failure = (error, retry) =>
  h(
    "div.notice.bad",
    { role: "alert" },
    h("span", withCode(error.message)),
    retry && button("Retry", retry),
  );

/** An element whose content is loaded. A later load cancels an earlier one. */
export class Slot {
  #loading = null;

  constructor(element) {
    this.element = element;
  }

  show(...content) {
    this.#loading?.abort();
    fill(this.element, content);
  }

  /** `make(signal)` resolves to the content. `waiting` is shown until then. */
  async load(make, waiting = "Loading…") {
    this.show(h("div.state.loading", { role: "status" }, waiting));
    const { signal } = (this.#loading = new AbortController());
    const content = await make(signal).catch((error) =>
      failure(error, () => this.load(make, waiting)),
    );
    if (!signal.aborted) fill(this.element, content);
  }
}
