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
  if (percent < 1e-4) return "<0.0001%";
  if (percent < 1) return `${Number(percent.toPrecision(2))}%`;
  return percent > 99.9 && logprob < 0 ? ">99.9%" : `${percent.toFixed(1)}%`;
}

export const time = (seconds) =>
  new Date(seconds * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
