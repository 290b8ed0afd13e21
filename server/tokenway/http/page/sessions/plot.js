// The mean reward of each version of the weights, in the order in which they sampled.

import { fill, h } from "../lib/dom.js";
import { number } from "../lib/format.js";
import { clipped } from "../lib/table.js";

const HEIGHT = 280;
const MARGIN = { top: 14, right: 20, bottom: 30 };
const CHARACTER_WIDTH = 7;
const LONGEST_LABEL = 20;
const ROOM_FOR_A_DOT = 9;
const MOVES = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity };

export const brief = (value) => String(Number(value.toPrecision(4)));

export const rangeOf = ({ min, max }) =>
  min < max ? `${brief(min)} to ${brief(max)}` : brief(min);

/** From 0 at `low` to 1 at `high`. The difference of two rewards can overflow. */
export function shareOf(value, low, high) {
  if (high - low === Infinity) return shareOf(value / 2, low / 2, high / 2);
  return high > low ? (value - low) / (high - low) : 0.5;
}

function svg(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return fill(element, children);
}

/** One standard deviation to each side of the mean, but not beyond any reward that was given. */
const bandOf = ({ mean, deviation, min, max }) => [
  Math.max(min, mean - deviation),
  Math.min(max, mean + deviation),
];

/** Round numbers that reach from `low` to `high`, or these two where there are none. */
function ticks(low, high) {
  const rough = high / 6 - low / 6;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 2.5, 5, 10].find((factor) => factor * power >= rough);
  const [first, last] = [Math.floor(low / step), Math.ceil(high / step)];
  const tick = (_, place) => Number(((first + place) * step).toPrecision(14));
  const round = Array.from({ length: last - first + 1 }, tick);
  const reach = round.every(Number.isFinite) && round[0] < round.at(-1);
  return [...new Set(reach ? round : [low, high])];
}

/** Names often differ only at their ends, as times and paths do. */
const shortened = (name) =>
  name.length > LONGEST_LABEL ? `…${name.slice(1 - LONGEST_LABEL)}` : name;

function drawing(points, width) {
  const bands = points.map(bandOf);
  const levels = ticks(Math.min(...bands.flat()), Math.max(...bands.flat()));
  const [low, high] = [levels[0], levels.at(-1)];
  const left = 20 + CHARACTER_WIDTH * Math.max(...levels.map((level) => String(level).length));
  const [right, bottom] = [width - MARGIN.right, HEIGHT - MARGIN.bottom];
  const step = (right - left) / points.length;
  const x = (place) => left + step * (place + 0.5);
  const y = (value) => bottom - shareOf(value, low, high) * (bottom - MARGIN.top);
  const through = (values) => values.map((value, place) => `${x(place)},${y(value)}`);

  const labels = points.map((point) => shortened(point.version));
  const room = 16 + CHARACTER_WIDTH * Math.max(...labels.map((label) => label.length));
  const every = Math.ceil(room / step);
  const isWhole = (place) => x(place) > room / 2 - 8 && x(place) < width + 8 - room / 2;
  const first = Math.max(
    0,
    labels.findIndex((_, place) => isWhole(place)),
  );
  const labelled = [...labels.keys()].filter((at) => (at - first) % every === 0 && isWhole(at));

  const [lows, highs] = [0, 1].map((side) => through(bands.map((band) => band[side])));
  const shapes = [
    levels.map((level) => [
      svg("line.grid", { x1: left, x2: right, y1: y(level), y2: y(level) }),
      svg("text.level", { x: left - 8, y: y(level) }, String(level)),
    ]),
    labelled.map((place) => [
      svg("line.grid", { x1: x(place), x2: x(place), y1: bottom, y2: bottom + 5 }),
      svg("text.version", { x: x(place), y: bottom + 19 }, labels[place]),
    ]),
    svg("polygon.band", { points: [...highs, ...lows.reverse()].join(" ") }),
    svg("polyline.mean", { points: through(points.map((point) => point.mean)).join(" ") }),
    step >= ROOM_FOR_A_DOT &&
      points.map(({ mean }, place) => svg("circle.dot", { cx: x(place), cy: y(mean), r: 3 })),
  ];
  const marker = (place) => [
    svg("line.cursor", { x1: x(place), x2: x(place), y1: MARGIN.top, y2: bottom }),
    svg("circle.chosen", { cx: x(place), cy: y(points[place].mean), r: 5 }),
  ];
  return { shapes, marker, placeAt: (offset) => Math.floor((offset - left) / step) };
}

function readout({ version, mean, deviation, count, min, max }) {
  const part = (name, value) => h("span", h("span.muted", name), " ", value);
  return [
    clipped("strong", version),
    part("mean", brief(mean)),
    part("deviation", brief(deviation)),
    part("range", rangeOf({ min, max })),
    part("rewards", number(count)),
  ];
}

/** Each point has a `version` and the statistics of its rewards. */
export function rewardPlot(points) {
  const [shapes, marker] = [svg("g", {}), svg("g", {})];
  const label = "Mean reward by weight version. The arrow keys move through the versions.";
  const attributes = { height: HEIGHT, tabindex: 0, role: "img", "aria-label": label };
  const canvas = svg("svg", attributes, shapes, marker);
  const caption = h("figcaption.row", { ariaLive: "polite" });
  let drawn, selected;

  function select(place) {
    selected = Math.max(0, Math.min(place, points.length - 1));
    fill(caption, readout(points[selected]));
    fill(marker, drawn?.marker(selected));
  }

  canvas.onpointermove = canvas.onpointerdown = (event) =>
    select(drawn.placeAt(event.clientX - canvas.getBoundingClientRect().left));
  canvas.onkeydown = (event) => {
    if (!MOVES[event.key] || event.altKey || event.metaKey) return;
    event.preventDefault();
    select(selected + MOVES[event.key]);
  };
  new ResizeObserver(([{ contentRect }]) => {
    if (!contentRect.width) return;
    drawn = drawing(points, contentRect.width);
    fill(shapes, drawn.shapes);
    select(selected);
  }).observe(canvas);

  select(points.length - 1);
  const legend = "The line is the mean, and the band one standard deviation to each side.";
  return h("figure.card.plot", caption, canvas, h("small", legend));
}
