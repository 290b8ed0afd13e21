// A chat as a tree of turns. An edit or another try is a new version of a turn, beside the old one,
// so nothing is overwritten. Each node has chosen one of its children, and that path is on screen.

import { newId } from "../lib/kept.js";

const nodeOf = (turn, parent) => ({ turn, parent, children: [], chosen: null });

export class Chat {
  root = nodeOf(null, null);
  /** A parent comes before its children. */
  #nodes = [];

  /** `saved` is from `toSaved`. */
  constructor(id = newId(), saved = []) {
    this.id = id;
    for (const { turn, parent } of saved) this.add(this.#nodes[parent] ?? this.root, turn);
    for (const [at, node] of this.#nodes.entries())
      if (saved[at].isChosen) node.parent.chosen = node;
  }

  toSaved() {
    const places = new Map(this.#nodes.map((node, at) => [node, at]));
    return this.#nodes.map((node) => ({
      turn: node.turn,
      parent: places.get(node.parent),
      isChosen: node.parent.chosen === node,
    }));
  }

  /** Of all versions, the oldest first. */
  get turns() {
    return this.#nodes.map((node) => node.turn);
  }

  /** The chosen nodes below that one. */
  path(from = this.root) {
    const nodes = [];
    for (let node = from.chosen; node; node = node.chosen) nodes.push(node);
    return nodes;
  }

  get last() {
    return this.path().at(-1) ?? this.root;
  }

  add(parent, turn) {
    const node = nodeOf(turn, parent);
    parent.children.push(node);
    parent.chosen = node;
    this.#nodes.push(node);
    return node;
  }

  /** For a node without children. */
  remove(node) {
    const { parent } = node;
    parent.children = parent.children.filter((child) => child !== node);
    parent.chosen = parent.children.at(-1) ?? null;
    this.#nodes = this.#nodes.filter((other) => other !== node);
  }
}

/** From the chat's first turn to that node's. */
export function turnsUpTo(node) {
  const turns = [];
  for (; node.turn; node = node.parent) turns.push(node.turn);
  return turns.reverse();
}
