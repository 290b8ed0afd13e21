// What outlasts a reload. It is in sessionStorage, so it stays in this tab and goes with the key.
// There is little room, so the most precious goes in first, and the page tells of what is left out.

import { h } from "./dom.js";
import { isKeyInUse } from "./key.js";
import { button, openDialog } from "./widgets.js";

const PREFIX = "tokenway.kept.";
/** In characters. Browsers give about 5,240,000, and the key and other views need some. */
const ROOM = 5_000_000;
const PAUSE_MS = 500;
/** In the order in which they get room. What is `spare` can be had again. */
export const RANKS = { typed: 0, attached: 1, received: 2, spare: 3 };

const sources = [];
/** By name, the value that was last listed, with its JSON. */
let encoded = new Map();
/** The labels of the entries that found no room. */
let leftOut = [];
let pause;

const warning = button("Not all is saved", explainWarning, "quiet.warn");
warning.hidden = true;

function explainWarning() {
  openDialog(
    "Not all is saved",
    h("p", "The browser keeps about 5 MB for a tab. A reload would lose:"),
    h(
      "ul.bullets",
      [...new Set(leftOut)].map((label) => h("li", label)),
    ),
    h("p.muted", "To make room, delete a chat, or discard a reply in Tokens."),
  );
}

export const recall = (name) => JSON.parse(sessionStorage.getItem(PREFIX + name));

/**
 * `list()` returns entries of `{ name, value, label, rank }`. Any that it no longer lists is
 * deleted. A value that is the same object as before counts as unchanged.
 */
export function keep(list) {
  sources.push(list);
}

/** Input and clicks save by themselves. Call this after any other change. */
export function keepSoon() {
  clearTimeout(pause);
  pause = setTimeout(save, PAUSE_MS);
}

function encode(entries) {
  const before = encoded;
  encoded = new Map();
  for (const { name, value } of entries) {
    const known = before.get(name);
    encoded.set(
      name,
      known && known.value === value ? known : { value, text: JSON.stringify(value) },
    );
  }
}

/** Returns the texts to store, by name. An entry that has grown too large keeps its older text. */
function fitting(entries) {
  const texts = new Map();
  let room = ROOM;
  for (const { name } of entries) {
    const fits = (text) => text !== null && PREFIX.length + name.length + text.length <= room;
    const text = [encoded.get(name).text, sessionStorage.getItem(PREFIX + name)].find(fits);
    if (text === undefined) continue;
    texts.set(name, text);
    room -= PREFIX.length + name.length + text.length;
  }
  return texts;
}

function save() {
  clearTimeout(pause);
  if (!isKeyInUse()) return;
  const entries = sources.flatMap((list) => list());
  entries.sort((a, b) => (a.rank ?? RANKS.typed) - (b.rank ?? RANKS.typed));
  encode(entries);
  const texts = fitting(entries);
  for (const stored of Object.keys(sessionStorage).filter((name) => name.startsWith(PREFIX))) {
    const isCurrent = sessionStorage.getItem(stored) === texts.get(stored.slice(PREFIX.length));
    if (!isCurrent) sessionStorage.removeItem(stored);
  }
  const lost = entries.filter(({ name, rank }) => {
    const isStored = texts.has(name) && store(name, texts.get(name));
    return rank !== RANKS.spare && !(isStored && texts.get(name) === encoded.get(name).text);
  });
  leftOut = lost.map(({ label }) => label);
  warning.hidden = leftOut.length === 0;
}

function store(name, text) {
  try {
    if (sessionStorage.getItem(PREFIX + name) === null) sessionStorage.setItem(PREFIX + name, text);
    return true;
  } catch (error) {
    if (error.name !== "QuotaExceededError") throw error;
    return false; // This browser has less room than most.
  }
}

/** Call it once every view has recalled what is its own. Returns the warning, for the header. */
export function startKeeping() {
  for (const type of ["input", "click"]) addEventListener(type, keepSoon, { capture: true });
  document.addEventListener("visibilitychange", save);
  addEventListener("pagehide", save);
  addEventListener("beforeunload", (event) => {
    save();
    if (isKeyInUse() && leftOut.length > 0) event.preventDefault();
  });
  return warning;
}

export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

/** Large values, each kept on its own. Other entries refer to them by id. */
export class Shelf {
  #values = new Map();

  constructor(name, rank, label) {
    Object.assign(this, { name, rank, label });
  }

  /** Returns the id. */
  put(value, id = newId()) {
    this.#values.set(id, value);
    return id;
  }

  /** Null if it found no room before a reload. */
  get(id) {
    if (!this.#values.has(id)) this.#values.set(id, recall(`${this.name}.${id}`));
    return this.#values.get(id);
  }

  /** The entries for `keep`, the most precious first. It lets all other values go. */
  entries(ids) {
    this.#values = new Map(ids.map((id) => [id, this.get(id)]));
    const { name, rank, label } = this;
    return [...this.#values]
      .filter(([, value]) => value !== null)
      .map(([id, value]) => ({ name: `${name}.${id}`, value, rank, label }));
  }
}
