// A text area that outlasts a reload, and whose typed text has a way back if the page replaces it.

import { h } from "./dom.js";
import { keep, RANKS, recall } from "./kept.js";
import { button } from "./widgets.js";

export class Editor {
  /** Whether the text is the user's, and so cannot be had again. */
  #isTyped;
  /** Typed texts that gave way to another, the latest last. */
  #earlier;

  /** `properties` are the text area's, and `label` names it in a sentence. */
  constructor(name, label, properties) {
    const saved = recall(name);
    this.element = h("textarea.mono", { spellcheck: false, ...properties });
    this.element.value = saved?.text ?? this.element.value;
    this.element.addEventListener("input", () => (this.#isTyped = true));
    this.#isTyped = saved?.isTyped ?? false;
    this.#earlier = recall(`${name}.earlier`) ?? [];
    this.undo = button("Undo", () => this.#bringBack(), "quiet");
    this.undo.title = "Bring back the text that you had typed";
    this.undo.hidden = this.#earlier.length === 0;
    keep(() => [
      {
        name,
        label,
        value: { text: this.text, isTyped: this.#isTyped },
        rank: this.#isTyped ? RANKS.typed : RANKS.spare,
      },
      { name: `${name}.earlier`, label: `${label}, as it was before`, value: [...this.#earlier] },
    ]);
  }

  get text() {
    return this.element.value;
  }

  get #isWorthKeeping() {
    return this.#isTyped && this.text.trim() !== "";
  }

  replace(text) {
    if (text === this.text) return;
    if (this.#isWorthKeeping) this.#earlier.push(this.text);
    this.#show(text, false);
  }

  /** What was typed since goes to the far end, so further clicks come round to it. */
  #bringBack() {
    const text = this.#earlier.pop();
    if (this.#isWorthKeeping) this.#earlier.unshift(this.text);
    this.#show(text, true);
    this.element.focus();
  }

  #show(text, isTyped) {
    this.element.value = text;
    this.element.dispatchEvent(new Event("input", { bubbles: true }));
    this.#isTyped = isTyped;
    this.undo.hidden = this.#earlier.length === 0;
  }
}
