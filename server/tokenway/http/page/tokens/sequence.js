// A prompt and its reply as one row of tokens, with all that is known of each.

import { getJson } from "../lib/api.js";

/** A token can be of several kinds, so each is a bit. */
export const KINDS = [
  ["control", "A marker of the chat format"],
  ["typed", "Text that spells a control token, and stays text"],
  ["replayed", "Sampled in an earlier turn, and reused id for id"],
  ["cached", "Found in the engine's prefix cache"],
  ["sampled", "Chosen by the model; the redder, the less likely"],
  ["forced", "Written by the gateway, such as the end of a thought"],
  ["diverged", "The first token that differs from the earlier call"],
  ["updated", "The first token from another version of the weights"],
].map(([name, meaning], place) => ({ name, meaning, bit: 1 << place }));

const UNSEEN = /[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;
const SIGNS = { "\n": "↵\n", "\t": "→\t", "\r": "␍" };
const hex = (value, digits) => value.toString(16).toUpperCase().padStart(digits, "0");

/** With a sign for each character that would be invisible, or would reorder its neighbours. */
const visible = (text) =>
  text.replace(UNSEEN, (found) => SIGNS[found] ?? `‹U+${hex(found.codePointAt(0), 4)}›`);

class Sequence {
  #pieces;
  #kinds;
  #versions;

  constructor(tokens, { pieces, typed_markers }) {
    const { ids, promptLength, scores = new Map(), spans } = tokens;
    this.#versions = tokens.weight_versions ?? [];
    this.ids = ids;
    this.promptLength = promptLength;
    /** By position: `{ logprob, alternatives }`, the latter as pairs of an id and a logprob. */
    this.scores = scores;
    this.#pieces = new Map(pieces.map((piece) => [piece.id, piece]));
    /** What each token adds to the text. That of half a character is empty. */
    this.texts = this.#decode();
    this.#kinds = new Uint8Array(ids.length);
    const control = ids.flatMap((id, at) => (this.#pieces.get(id).control ? [[at, at + 1]] : []));
    const updated = this.#versions
      .filter(({ version }, at, all) => at > 0 && version !== all[at - 1].version)
      .map(({ start }) => [start, start + 1]);
    const all = { ...spans, control, updated, typed: typed_markers };
    for (const { name, bit } of KINDS) {
      for (const [start, end] of all[name] ?? []) {
        for (let at = start; at < Math.min(end, ids.length); at++) this.#kinds[at] |= bit;
      }
    }
  }

  #decode() {
    const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
    let isInCharacter = false;
    return this.ids.map((id) => {
      const { text, bytes } = this.#pieces.get(id);
      const broken = isInCharacter && !bytes ? decoder.decode() : "";
      isInCharacter = Boolean(bytes);
      return bytes ? decoder.decode(new Uint8Array(bytes), { stream: true }) : broken + text;
    });
  }

  label = (position) => visible(this.texts[position]) || "◦";

  /** Any id of the row or of an alternative, on its own: quoted text, or bytes. */
  spell(id) {
    const { text, bytes } = this.#pieces.get(id);
    return bytes
      ? bytes.map((byte) => `\\x${hex(byte, 2)}`).join("")
      : visible(JSON.stringify(text));
  }

  /** The version of the weights that sampled the token, if it is known. */
  versionAt = (position) =>
    this.#versions.find(({ start, end }) => start <= position && position < end)?.version;

  is = (kind, position) => Boolean(this.#kinds[position] & kind.bit);

  kindsAt = (position) => KINDS.filter((kind) => this.is(kind, position));

  countOf = (kind) => this.#kinds.reduce((sum, bits) => sum + Boolean(bits & kind.bit), 0);

  /** Where the next run of that kind starts. The search goes round at the end. */
  nextRun(kind, after) {
    for (let step = 1; step <= this.ids.length; step++) {
      const at = (after + step) % this.ids.length;
      if (this.is(kind, at) && !this.is(kind, at - 1)) return at;
    }
  }

  /** The token in which that text next starts, or undefined. The search goes round too. */
  find(text, after) {
    const whole = this.texts.join("");
    const later = whole.indexOf(text, this.texts.slice(0, after + 1).join("").length);
    let offset = later < 0 ? whole.indexOf(text) : later;
    if (offset >= 0) return this.texts.findIndex((own) => (offset -= own.length) < 0);
  }
}

/**
 * `tokens` has `model`, `ids`, `promptLength`, `scores`, and `spans`, which gives the runs of each
 * kind as pairs of a start and an end. If `model` is null, no served model can spell the ids.
 * It may have `weight_versions`, a list of `{ version, start, end }` over `ids`, in order.
 */
export async function loadSequence(tokens, signal) {
  const scores = [...(tokens.scores?.values() ?? [])];
  const others = new Set(scores.flatMap((score) => score.alternatives.map(([id]) => id)));
  const ids = [...tokens.ids, ...others];
  if (tokens.model === null) {
    const pieces = ids.map((id) => ({ id, text: `‹${id}›` }));
    return new Sequence(tokens, { pieces, typed_markers: [] });
  }
  const body = JSON.stringify({ model: tokens.model, tokens: ids, return_pieces: true });
  const reply = await getJson("detokenize", { body, signal });
  const typed_markers = reply.typed_markers.filter(([, end]) => end <= tokens.ids.length);
  return new Sequence(tokens, { pieces: reply.pieces, typed_markers });
}

/** For `loadSequence`. `scores`, `forced` and `weight_versions` count from the reply's start. */
export function promptAndReply({
  model,
  prompt,
  output = [],
  scores = [],
  forced = [],
  weight_versions,
  spans = {},
}) {
  const start = prompt.length;
  const isForced = new Set(forced);
  const ofReply = { sampled: [], forced: [] };
  for (const at of output.keys()) {
    ofReply[isForced.has(at) ? "forced" : "sampled"].push([start + at, start + at + 1]);
  }
  return {
    model,
    ids: prompt.concat(output),
    promptLength: start,
    scores: new Map(scores.map((score, at) => [start + at, score])),
    spans: { ...spans, ...ofReply },
    weight_versions: weight_versions?.map((span) => ({
      version: span.version,
      start: start + span.start,
      end: start + span.end,
    })),
  };
}
