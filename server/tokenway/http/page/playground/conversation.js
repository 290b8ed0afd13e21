// The list of turns, and the reply that is being added to it.

import { h } from "../lib/dom.js";
import { empty } from "../lib/states.js";
import { Reply } from "./reply.js";
import { replyTurn, resultsForm, userTurn } from "./turns.js";

export class Conversation {
  #turns = [];
  #options;
  #list = h("div.turns", { role: "log" });
  #welcome = empty(
    "Try a model",
    "Its thinking, answer and tool calls stream in apart, and each reply can be opened token by token.",
  );
  #results = null;
  /** The latest reply, or null. */
  reply = null;
  element = h("div.conversation", this.#list);

  /**
   * `request(messages)` returns a body, or undefined once it has told the user why it cannot.
   * `onChange(isBusy)` is called when a reply starts or ends, and `edit(text)` for a turn taken back.
   * `offerFocus(control)` names the control that the user is likely to want next.
   */
  constructor(options) {
    this.#options = options;
    this.cut(0);
  }

  get isBusy() {
    return this.reply?.isOver === false;
  }

  /** The history, from the first turn to before `end`. */
  messages = (end) => this.#turns.slice(0, end).flatMap((turn) => turn.message ?? []);

  /** Keeps the first `length` turns. */
  cut(length) {
    if (this.isBusy) this.reply.stop();
    this.reply = null;
    this.#results?.remove();
    for (const turn of this.#turns.splice(length)) turn.element.remove();
    if (length === 0) this.#list.append(this.#welcome);
    this.#options.onChange(this.isBusy);
  }

  /** Returns whether it was sent. */
  say(text) {
    const place = this.#turns.length;
    const turn = userTurn(text, () => {
      this.cut(place);
      this.#options.edit(text);
    });
    return this.#continue(place, [turn]);
  }

  /** Puts `added` in place of the turns from `place` on, and gets the model's reply. */
  #continue(place, added) {
    const body = this.#options.request([
      ...this.messages(place),
      ...added.map((turn) => turn.message),
    ]);
    if (!body) return false;
    this.cut(place);
    const reply = (this.reply = new Reply(body));
    const turn = replyTurn(reply, {
      again: () => this.#continue(place + added.length, []),
      showTokens: () => this.#options.showTokens(body, reply.tokens),
    });
    this.#turns.push(...added, turn);
    this.#welcome.remove();
    this.#list.append(...added.map(({ element }) => element), turn.element);
    this.#scrollToEnd();
    this.#options.onChange(this.isBusy);
    this.#follow(reply, turn);
    return true;
  }

  async #follow(reply, turn) {
    const draw = () => {
      const { scrollHeight, scrollTop, clientHeight } = this.element;
      turn.update();
      if (scrollHeight - scrollTop - clientHeight < 40) this.#scrollToEnd();
    };
    let frame;
    await reply.stream(() => {
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(draw);
    });
    if (reply !== this.reply) return;
    cancelAnimationFrame(frame);
    draw();
    this.#options.onChange(this.isBusy);
    if (reply.finish && reply.calls.length) {
      this.#results = resultsForm(reply.calls, (turns) =>
        this.#continue(this.#turns.length, turns),
      );
      this.#list.append(this.#results);
      this.#options.offerFocus(this.#results.elements[0]);
      this.#scrollToEnd();
    }
  }

  #scrollToEnd() {
    this.element.scrollTop = this.element.scrollHeight;
  }
}
