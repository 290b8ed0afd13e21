// The groups of sessions, each with how one reward is spread in it.

import { fill, h } from "../lib/dom.js";
import { number } from "../lib/format.js";
import { figure, table } from "../lib/table.js";
import { badge, button } from "../lib/widgets.js";
import { groupLink, keyColumn } from "./filters.js";
import { moment } from "./list.js";
import { notePlace } from "./place.js";
import { brief, rangeOf, shareOf } from "./plot.js";

const PAGE = 50;

const nameOf = ({ key, group }) => `${key} ${group}`;

/** From the least to the most, with a mark at the mean. All groups have the scale of `all`. */
function spread(own, all) {
  if (own.count > 1 && own.min === own.max) {
    const title = "No reward in it is better than another, so it gives no advantage to learn from.";
    return Object.assign(badge("All the same", "warn"), { title });
  }
  const bar = h("span.spread", { ariaHidden: true });
  for (const name of ["min", "mean", "max"]) {
    bar.style.setProperty(`--${name}`, `${100 * shareOf(own[name], all.min, all.max)}%`);
  }
  return [bar, h("small.clipped", rangeOf(own))];
}

const columns = (hasKeys) => [
  { name: "Group", cell: (group) => groupLink(group, hasKeys) },
  ...(hasKeys ? [keyColumn] : []),
  figure("Sessions", ({ sessions }) => number(sessions)),
  figure("Closed", ({ closed }) => number(closed)),
  figure("Rewards", ({ own }) => number(own?.count ?? 0)),
  figure("Mean", ({ own }) => own && h("strong", brief(own.mean))),
  figure("Deviation", ({ own }) => own && brief(own.deviation)),
  { name: "Range", cell: ({ own, all }) => own && spread(own, all) },
  { ...figure("Started", ({ started_at }) => moment(started_at)), sort: "descending" },
];

/** `show(series)` gives it the reward, if there is any. */
export function groupTable({ groups, left_out }, { hasKeys, place, list }) {
  const whenEmpty = "No session has a group.";
  const rows = table("Groups", columns(hasKeys), { nameOf, whenEmpty });
  const footer = h("div.row.footer");
  const atPlace = groups.findIndex((group) => nameOf(group) === place.name);
  let shown = Math.max(PAGE, place.rows, atPlace + PAGE / 2);

  function show(all) {
    const byName = new Map(all?.by_group.map((own) => [nameOf(own), own]));
    const withRewards = (group) => ({ ...group, own: byName.get(nameOf(group)), all });
    rows.show(groups.slice(0, shown).map(withRewards));

    function showMore() {
      shown += PAGE;
      show(all);
      notePlace(list);
    }

    if (shown < groups.length) return fill(footer, button("Show more", showMore));
    const note = `These are the newest ${number(groups.length)}. Search to find an older group.`;
    fill(footer, left_out.includes("groups") && h("small", note));
  }

  return { element: h("section.stack", h("h2", "Groups"), rows.element, footer), show };
}
