// A chat on the screen, and the reply that is being added to it.

import { h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { empty } from "../lib/states.js";
import { focusPager, pager } from "../lib/widgets.js";
import { turnsUpTo } from "./chat.js";
import { isUnanswered, messagesOf, wholeCalls } from "./history.js";
import { newReply, stream, tokenShelf } from "./reply.js";
import { requestOf } from "./request.js";
import { callsForm, turnView } from "./turns.js";

const NEAR_THE_END_PX = 40;

const resultsTurn = (calls) => ({
  role: "tool",
  results: calls.map(({ id, name, result }) => ({ id, name, text: result })),
});

export class Conversation {
  #chat;
  #options;
  #list = h("div.turns", { role: "log" });
  #welcome = empty(
    "Try a model",
    "Its thinking, answer and tool calls stream in apart, ",
    "and each reply can be opened token by token.",
  );
  /** A `node` with its `element` and perhaps `update()`, for each turn on the screen. */
  #views = [];
  /** The form for the last reply's calls, with that reply's `node`. */
  #form = null;
  /** The `reply` that is streaming, with its `abort`. */
  #running = null;
  element = h("div.conversation", this.#list);

  /**
   * `prepare(messages)` returns a `body` with its `settings`, or null once it has said why not.
   * `onChange(hasOtherTurns)` is called when the turns have changed, or a reply has ended.
   * `offerUndo(text, undo)` tells of a change that has taken turns off the screen.
   * `offerFocus(control)` names the control that the user is likely to want next.
   * `showTokens(body, outcome)` opens the Tokens view.
   */
  constructor(options) {
    this.#options = options;
  }

  get isBusy() {
    return this.#running !== null;
  }

  show(chat) {
    this.#halt();
    this.#chat = chat;
    this.#draw();
    this.scrollToEnd();
  }

  stop() {
    if (!this.isBusy) return;
    this.#halt();
    this.#drawAtEnd();
  }

  /** Returns whether the user's turn was sent. */
  say(turn) {
    return this.#ask(this.#chat.last, [...this.#typedResults(), turn]);
  }

  /** What would be sent now, with the user's `turn` if there is one. Null if nothing is new. */
  nextMessages(turn) {
    const typed = this.#typedResults();
    if (!turn && typed.length === 0) return null;
    const added = turn ? [...typed, turn] : [resultsTurn(this.#openCalls)];
    return messagesOf([...turnsUpTo(this.#chat.last), ...added]);
  }

  /** What the last reply was an answer to, or null. */
  lastMessages() {
    const { parent } = this.#chat.last;
    return parent && messagesOf(turnsUpTo(parent));
  }

  scrollToEnd() {
    this.element.scrollTop = this.element.scrollHeight;
  }

  get #openCalls() {
    const { turn } = this.#chat.last;
    return turn && !this.isBusy ? wholeCalls(turn) : [];
  }

  /** They go along with a message that is sent before them. */
  #typedResults() {
    const answered = this.#openCalls.filter(({ result }) => result !== "");
    return answered.length ? [resultsTurn(answered)] : [];
  }

  /** Puts the `added` turns and the model's reply below `parent`, beside what was there. */
  #ask(parent, added) {
    const chat = this.#chat;
    const asked = this.#options.prepare(messagesOf([...turnsUpTo(parent), ...added]));
    if (!asked) return false;
    this.#halt();
    const [before, ...later] = chat.path(parent);
    if (before && later.length === 0 && isUnanswered(before.turn)) chat.remove(before);
    const reply = newReply(asked.body.get("model"));
    [...added, reply].reduce((node, turn) => chat.add(node, turn), parent);
    this.#follow(reply, asked);
    if (later.length > 0) {
      const text = `The version before is kept, with ${count(later.length, "later turn")}.`;
      this.#options.offerUndo(text, () => this.#choose(before));
    }
    return true;
  }

  async #follow(reply, asked) {
    const abort = new AbortController();
    this.#running = { reply, abort };
    this.#draw();
    this.scrollToEnd();
    const { update } = this.#views.at(-1);
    let frame;
    await stream(reply, asked, abort.signal, () => {
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => this.#stayingAtEnd(update));
    });
    if (abort.signal.aborted) return;
    this.#running = null;
    this.#drawAtEnd();
  }

  /** What has arrived of a reply stays in its chat. */
  #halt() {
    if (!this.#running) return;
    this.#running.abort.abort();
    this.#running.reply.state = "stopped";
    this.#running = null;
  }

  #choose(node) {
    this.#halt();
    node.parent.chosen = node;
    this.#draw();
  }

  #viewOf(node) {
    const { turn, parent } = node;
    const place = parent.children.indexOf(node);
    const go = (to) => {
      const other = parent.children[to];
      this.#choose(other);
      focusPager(this.#views.find((view) => view.node === other).element, to > place);
    };
    const showTokens = () => {
      const { settings, outcome } = tokenShelf.get(turn.id);
      this.#options.showTokens(requestOf(settings, messagesOf(turnsUpTo(parent))), outcome);
    };
    const actions = {
      versions: pager("version", place, parent.children.length, go),
      replace: (edited) => this.#ask(parent, [edited]),
      again: () => this.#ask(parent, []),
      showTokens,
    };
    return { node, ...turnView(turn, actions) };
  }

  /** The turns that stay are left alone, and with them the reader's focus and selection. */
  #draw() {
    const path = this.#chat.path();
    const differing = this.#views.findIndex(({ node }, at) => node !== path[at]);
    if (differing >= 0) for (const { element } of this.#views.splice(differing)) element.remove();
    this.#views.at(-1)?.update?.();
    const added = path.slice(this.#views.length).map((node) => this.#viewOf(node));
    this.#views.push(...added);
    for (const { element } of added) this.#list.append(element);
    if (path.length) this.#welcome.remove();
    else this.#list.append(this.#welcome);
    this.#drawForm();
    this.#options.onChange(differing >= 0 || added.length > 0);
  }

  #drawForm() {
    const [node, calls] = [this.#chat.last, this.#openCalls];
    if (this.#form?.node === node) return;
    this.#form?.element.remove();
    this.#form = null;
    if (calls.length === 0) return;
    this.#form = { node, element: callsForm(calls, () => this.#ask(node, [resultsTurn(calls)])) };
    this.#list.append(this.#form.element);
  }

  #drawAtEnd() {
    this.#stayingAtEnd(() => this.#draw());
    if (this.#form) this.#options.offerFocus(this.#form.element.elements[0]);
  }

  /** A reader who has scrolled up is left there. */
  #stayingAtEnd(change) {
    const { scrollHeight, scrollTop, clientHeight } = this.element;
    change();
    if (scrollHeight - scrollTop - clientHeight < NEAR_THE_END_PX) this.scrollToEnd();
  }
}
