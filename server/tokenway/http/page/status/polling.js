// Figures that are read again and again, and that say so when they are no longer current.

import { fill, h } from "../lib/dom.js";
import { time } from "../lib/format.js";
import { failure } from "../lib/states.js";

const PATIENCE_MS = 4000;
/** A slow answer is still worth having, but a connection may be dead without being closed. */
const GIVE_UP_MS = 20_000;
const RETRY_MS = 2000;
const TICK_MS = 250;

/** By the wall clock, which goes on while the computer sleeps, but which may be set back. */
const since = (moment) => Math.abs(Date.now() - moment);

export class Polled {
  /** Why the last reading failed, and when the figures were read. */
  problem = h("div");
  age = h("small.age");
  #read;
  #show;
  #everyMs;
  #silence;
  #value = null;
  #readAt = 0;
  #shown;

  /**
   * `show(value, isStale)` is called when either changes. The value is null until one is read.
   * `whenSilent` is said while an answer is overdue.
   */
  constructor(read, show, { seconds, whenSilent }) {
    this.#read = read;
    this.#show = show;
    this.#everyMs = seconds * 1000;
    this.#silence = new Error(whenSilent);
  }

  /** For when the question has changed. */
  forget() {
    this.#value = null;
  }

  /** Until the signal aborts. A hidden tab asks nothing. */
  run(signal) {
    let [askedAt, endedAt, error] = [null, 0, null];

    const ask = async () => {
      askedAt = Date.now();
      const timeout = AbortSignal.timeout(GIVE_UP_MS);
      try {
        const value = await this.#read(AbortSignal.any([signal, timeout]));
        if (signal.aborted) return;
        [this.#value, this.#readAt, error] = [value, Date.now(), null];
      } catch (cause) {
        error = timeout.aborted ? this.#silence : cause;
      }
      [askedAt, endedAt] = [null, Date.now()];
      tick();
    };

    const tick = () => {
      if (signal.aborted) return clearInterval(timer);
      const isDue = since(endedAt) >= (error ? RETRY_MS : this.#everyMs);
      if (askedAt === null && isDue && !document.hidden) ask();
      const isOverdue = askedAt !== null && since(askedAt) > PATIENCE_MS;
      const waitsForKey = document.querySelector("dialog[open]") !== null;
      if (isOverdue && !waitsForKey) error = this.#silence;
      this.#draw(error);
    };

    const timer = setInterval(tick, TICK_MS);
    document.addEventListener("visibilitychange", tick, { signal });
    tick();
  }

  /** What has not changed is left alone, and with it the reader's selection and focus. */
  #draw(error) {
    const isOld = since(this.#readAt) > this.#everyMs + PATIENCE_MS + 2 * TICK_MS;
    const isStale = Boolean(error) || (this.#value !== null && isOld);
    const when = this.#value && time(this.#readAt / 1000);
    const age = when ? `${isStale ? "Not current. Last read" : "As of"} ${when}` : "";
    if (this.age.textContent !== age) this.age.textContent = age;
    this.age.classList.toggle("outdated", isStale);
    if (this.problem.textContent !== (error?.message ?? "")) {
      fill(this.problem, error && failure(error));
    }
    const state = JSON.stringify([this.#value, isStale]);
    if (this.#shown !== (this.#shown = state)) this.#show(this.#value, isStale);
  }
}
