// All chats of this tab, with the controls that choose, start and delete one.

import { fill, h } from "../lib/dom.js";
import { keepSoon, recall } from "../lib/kept.js";
import { button, isConfirmed } from "../lib/widgets.js";
import { Chat } from "./chat.js";

const TITLE_CHARACTERS = 40;

function titleOf(chat) {
  const first = chat.root.chosen?.turn;
  if (!first) return "New chat";
  const text = first.text.slice(0, 200).trim().replace(/\s+/g, " ") || first.images[0].name;
  const characters = [...text];
  return characters.length > TITLE_CHARACTERS
    ? `${characters.slice(0, TITLE_CHARACTERS).join("")}…`
    : text;
}

export class Chats {
  #all;
  #onChoice;
  #select = h("select", { ariaLabel: "Chat" });
  #delete = button("Delete chat", () => this.#deleteCurrent(), "quiet");
  controls = [button("New chat", () => this.#startNew(), "quiet"), this.#select, this.#delete];

  /** `onChoice(chat)` is called when another becomes the `current` one. */
  constructor(onChoice) {
    const saved = recall("playground.chats") ?? { ids: [] };
    this.#all = saved.ids.map((id) => new Chat(id, recall(`playground.chat.${id}`) ?? []));
    for (const turn of this.#all.flatMap((chat) => chat.turns)) {
      if (turn.state === "running") turn.state = "interrupted";
    }
    this.current = this.#all.find(({ id }) => id === saved.current) ?? new Chat();
    this.#onChoice = onChoice;
    this.#select.onchange = () => this.#choose(this.#all[this.#select.selectedIndex]);
    this.draw();
  }

  /** The current one first, and then the newest, as they deserve room. */
  get byWorth() {
    return [...new Set([this.current, ...this.#all.toReversed()])];
  }

  entries() {
    const value = { ids: this.#all.map(({ id }) => id), current: this.current.id };
    return [
      { name: "playground.chats", value, label: "The list of chats" },
      ...this.byWorth.map((chat) => ({
        name: `playground.chat.${chat.id}`,
        value: chat.toSaved(),
        label: `The latest of the chat “${titleOf(chat)}”`,
      })),
    ];
  }

  /** Call it when the current chat has changed. */
  draw() {
    this.#all = this.#all.filter((chat) => chat.root.chosen || chat === this.current);
    if (!this.#all.includes(this.current)) this.#all.push(this.current);
    const titles = this.#all.map(titleOf);
    const shown = [...this.#select.options].map((option) => option.text);
    // The list may be open as a reply ends.
    if (titles.join("\n") !== shown.join("\n")) {
      fill(
        this.#select,
        titles.map((title) => new Option(title)),
      );
    }
    this.#select.selectedIndex = this.#all.indexOf(this.current);
    this.#select.hidden = this.#all.length === 1;
    this.#delete.hidden = !this.current.root.chosen;
  }

  #choose(chat) {
    this.current = chat;
    this.#onChoice(chat);
    keepSoon();
  }

  #startNew() {
    this.#choose(new Chat());
  }

  async #deleteCurrent() {
    const warning = "It cannot be brought back, and neither can its other versions.";
    if (!(await isConfirmed("Delete this chat?", warning, "Delete it"))) return;
    this.#all = this.#all.filter((chat) => chat !== this.current);
    this.#startNew();
  }
}
