// The sessions that were chosen, the newest first.

import { getJson, urlOf } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count, number, rounded } from "../lib/format.js";
import { linkTo } from "../lib/route.js";
import { empty, failure } from "../lib/states.js";
import { clipped, figure, table } from "../lib/table.js";
import { badge, button } from "../lib/widgets.js";
import { chosen, groupLink, isFiltered, keyColumn } from "./filters.js";
import { namedRewards } from "./notes.js";
import { notePlace } from "./place.js";

const PAGE = 50;
const MOST_PER_REQUEST = 1000;
/** How many sessions may have come in above the reader's place, for it to be found again. */
const MOST_NEW = 2000;

const nameOf = ({ key, id }) => `${key} ${id}`;
const below = (text) => text && clipped("small", text);

export function moment(seconds) {
  const date = new Date(seconds * 1000);
  return [
    date.toLocaleTimeString(),
    below(date.toLocaleDateString(undefined, { dateStyle: "medium" })),
  ];
}

const columns = (hasKeys) => [
  {
    name: "Session",
    cell: ({ id, key, preview, closed }) => [
      h(
        "div.titled",
        clipped("a", id, { href: linkTo("sessions", { id, key }) }),
        closed && badge("closed"),
      ),
      below(preview),
    ],
  },
  ...(hasKeys ? [keyColumn] : []),
  { name: "Group", cell: (session) => session.group && groupLink(session, hasKeys) },
  {
    name: "Model",
    cell: ({ models, last_weight_versions }) => [
      models.length > 0 && clipped("span", models.join(", ")),
      below([...new Set(Object.values(last_weight_versions))].join(", ") || null),
    ],
  },
  {
    name: "Reward",
    cell: (session) => [
      session.reward !== null && clipped("strong", rounded(session.reward)),
      below(namedRewards(session) || null),
      session.has_call_rewards && below("by call"),
    ],
  },
  figure("Calls", ({ call_count }) => number(call_count)),
  figure("Tokens", (own) => [
    `${number(own.input_tokens)} in`,
    below(`${number(own.output_tokens)} out`),
  ]),
  { ...figure("Started", ({ created_at }) => moment(created_at)), sort: "descending" },
];

export function noSessions() {
  const covered = "The search covers ids, keys, models, groups, previews and metadata.";
  const advice = [
    "Give an agent the base URL ",
    h("code", urlOf("sessions/ID/v1")),
    ", with any ID.",
  ];
  return isFiltered() ? empty("No session matches", covered) : empty("No sessions yet", advice);
}

/** Fills `element`, and resolves once it reaches to the `place`. */
export async function showSessions(element, { hasKeys, place, signal }) {
  const rows = table("Sessions", columns(hasKeys), { nameOf });
  const footer = h("div.row.footer");
  const [params, sessions] = [{ ...chosen(), order: "newest" }, []];
  let page = { has_more: true };

  /** The server searches a bounded number of sessions at a time, so a page can be short. */
  async function readUpTo(wanted) {
    while (page.has_more && sessions.length < wanted) {
      const limit = Math.min(wanted - sessions.length, MOST_PER_REQUEST);
      const cursor = page.next_cursor;
      page = await getJson("sessions", { params: { ...params, limit, cursor }, signal });
      if (!page.data.length) continue;
      // The store has them in the order in which their first calls ended.
      sessions.push(...page.data);
      rows.show(sessions.sort((one, other) => other.created_at - one.created_at));
      fill(footer, h("small", { role: "status" }, "Looking for older ones…"));
      if (!rows.element.isConnected) fill(element, rows.element, footer);
    }
  }

  function showFooter(problem) {
    const shown = count(sessions.length, "session");
    const text = h("small", page.has_more ? `The newest ${shown}` : shown);
    fill(footer, problem ?? [page.has_more && button("Show more", showMore), text]);
  }

  async function showMore() {
    fill(footer, h("small", { role: "status" }, "Looking for older ones…"));
    try {
      await readUpTo(sessions.length + PAGE);
      showFooter();
      notePlace(element);
    } catch (error) {
      showFooter(failure(error, showMore));
    }
  }

  await readUpTo(Math.max(PAGE, place.rows));
  const found = () => sessions.findIndex((session) => nameOf(session) === place.name);
  while (place.name && found() < 0 && page.has_more && sessions.length < place.rows + MOST_NEW) {
    await readUpTo(sessions.length + 5 * PAGE);
  }
  if (place.name) await readUpTo(found() + PAGE / 2);
  if (!sessions.length) fill(element, noSessions());
  showFooter();
}
