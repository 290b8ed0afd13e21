// The rewards of the chosen sessions, as the server sums them up: over the weights, and by group.

import { getJson } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count, number } from "../lib/format.js";
import { empty } from "../lib/states.js";
import { facts, select } from "../lib/widgets.js";
import { changeAddress, params } from "./address.js";
import { chosen } from "./filters.js";
import { groupTable } from "./groups.js";
import { noSessions } from "./list.js";
import { brief, rangeOf, rewardPlot } from "./plot.js";

/** Older groups change no figure, so only their table tells of them. */
const LEFT_OUT = {
  sessions: "older sessions",
  versions: "older versions",
  rewards: "further named rewards",
};

const idOf = ({ of, name }) => (name === null ? of : `${of}:${name}`);
const labelOf = ({ of, name }) => `${name ?? "Reward"}, of ${of}`;

/** A choice that is kept in the address. `options` are pairs of a value and its label. */
function choice(name, label, options, onChange) {
  const control = select(options, { ariaLabel: label, hidden: options.length < 2 });
  control.value = params()[name];
  if (control.selectedIndex < 0) control.selectedIndex = 0;
  control.onchange = () => {
    changeAddress({ [name]: control.value });
    onChange();
  };
  return control;
}

function versionSection(series) {
  const byModel = Map.groupBy(series.by_version, (point) => point.model);
  const known = (name) => byModel.get(name)?.filter((point) => point.version !== null) ?? [];
  // The policy comes before a judge, whose weights stay the same.
  const names = [...byModel.keys()].sort((one, other) => known(other).length - known(one).length);
  const options = names.map((name) => [name]);
  const model = choice("model", "Model", options, draw);
  const content = h("div.stack");

  function draw() {
    const points = known(model.value);
    const missing = series.count - points.reduce((sum, point) => sum + point.count, 0);
    const cause = "The engine has told no version for these calls.";
    const note = `Not in the plot: ${count(missing, "reward")} of another model or of unknown weights.`;
    fill(
      content,
      points.length
        ? [rewardPlot(points), missing > 0 && h("small", note)]
        : h("div.card", empty("No weight versions", cause)),
    );
  }

  draw();
  const title = h("h2", "Reward over weight versions");
  return h("section.stack", h("header.row", title, model), content);
}

const totals = (reply, series) =>
  facts({
    Sessions: number(reply.session_count),
    Groups: number(reply.groups.length) + (reply.left_out.includes("groups") ? "+" : ""),
    [`Rewarded ${series?.of ?? "sessions"}`]: number(series?.count ?? 0),
    Mean: series && brief(series.mean),
    "Standard deviation": series && brief(series.deviation),
    Range: series && rangeOf(series),
  });

function noRewards() {
  const example = h("code", '{"reward": 1, "group": "task-7"}');
  const advice = ["Send ", h("code", "PATCH /sessions/ID"), " with a body such as ", example, "."];
  return h("div.card", empty("No rewards yet", advice));
}

export async function showRewards(element, { hasKeys, place, signal }) {
  const reply = await getJson("rewards", { params: chosen(), signal });
  const leftOut = reply.left_out.flatMap((kind) => LEFT_OUT[kind] ?? []).join(", ");
  const warning = `This is more than the server sums up at once. Left out: ${leftOut}.`;
  const notice = leftOut ? h("p.notice.warn", warning) : null;
  if (!reply.session_count) return fill(element, notice, noSessions());
  const options = reply.rewards.map((series) => [idOf(series), labelOf(series)]);
  const reward = choice("reward", "Reward", options, draw);
  const [summary, versions] = [h("div.tiles"), h("div")];
  const groups = groupTable(reply, { hasKeys, place, list: element });

  function draw() {
    const series = reply.rewards[reward.selectedIndex];
    fill(summary, totals(reply, series));
    fill(versions, series ? versionSection(series) : noRewards());
    groups.show(series);
  }

  draw();
  reward.hidden = false;
  const picker = options.length > 0 && h("label.row", h("span.muted", "Showing"), reward);
  fill(element, h("div.stack.rewards", notice, picker, summary, versions, groups.element));
}
