// Numbers and times as people read them.

const NONE = "–";

export const number = (value) => value?.toLocaleString("en") ?? NONE;

export const rounded = (value) => (value == null ? NONE : String(Number(value.toPrecision(6))));

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds == null) return NONE;
  return seconds < 1 ? `${Number((seconds * 1000).toPrecision(3))} ms` : `${seconds.toFixed(1)} s`;
}

export function probability(logprob) {
  const percent = 100 * Math.exp(logprob);
  return percent < 0.1 ? "<0.1%" : `${percent.toFixed(1)}%`;
}

export const time = (seconds) =>
  new Date(seconds * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
