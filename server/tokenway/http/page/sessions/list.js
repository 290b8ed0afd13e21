// The searchable list of sessions.

import { getJson, urlOf } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { number, rounded, time } from "../lib/format.js";
import { linkTo } from "../lib/route.js";
import { empty, Slot } from "../lib/states.js";
import { button, table } from "../lib/widgets.js";
import { exportButton } from "./export.js";
import { allItems } from "./routes.js";

const TYPING_PAUSE_MS = 250;
const COLUMNS = [
  {
    name: "Session",
    cell: ({ id, key, preview }) => [
      h("a", { href: linkTo("sessions", { id, key }) }, id),
      h("small.preview.clipped", preview),
    ],
  },
  { name: "Key", cell: ({ key }) => key },
  { name: "Model", cell: ({ models }) => models.join(", ") },
  { name: "Calls", cell: ({ call_count }) => number(call_count), numeric: true },
  { name: "Input", cell: ({ input_tokens }) => number(input_tokens), numeric: true },
  { name: "Output", cell: ({ output_tokens }) => number(output_tokens), numeric: true },
  { name: "Reward", cell: ({ reward }) => rounded(reward), numeric: true },
  { name: "Last call", cell: ({ updated_at }) => time(updated_at), numeric: true },
];

/** The server searches a bounded number of sessions at a time, so a page can be empty. */
async function nextMatches(search, cursor, signal) {
  for (;;) {
    const page = await getJson("sessions", { params: { search, cursor }, signal });
    if (page.data.length || !page.has_more) return page;
    cursor = page.next_cursor;
  }
}

async function matches(search, signal) {
  const first = await nextMatches(search, null, signal);
  if (!first.data.length) {
    const advice = [
      "Give an agent the base URL ",
      h("code", urlOf("sessions/ID/v1")),
      ", with any ID.",
    ];
    return search
      ? empty("No session matches", "The search covers ids, keys, models, previews and metadata.")
      : empty("No sessions yet", advice);
  }
  const rows = table("Sessions", COLUMNS);
  const more = new Slot(h("div"));

  function moreButton({ has_more, next_cursor }) {
    async function addPage(own) {
      const page = await nextMatches(search, next_cursor, own);
      rows.add(page.data);
      return moreButton(page);
    }
    return has_more && button("Show more", () => more.load(addPage));
  }

  rows.show(first.data);
  more.show(moreButton(first));
  return [rows.element, more.element];
}

export function sessionList() {
  const input = h("input", {
    type: "search",
    placeholder: "Search",
    ariaLabel: "Search sessions",
    maxLength: 1024,
  });
  const results = new Slot(h("div.stack"));
  const problem = h("div");
  const refresh = () => results.load((signal) => matches(input.value, signal));
  let pause;
  input.oninput = () => {
    clearTimeout(pause);
    pause = setTimeout(refresh, TYPING_PAUSE_MS);
  };

  function allMatches() {
    const search = input.value;
    return allItems((cursor) => nextMatches(search, cursor));
  }

  const controls = [
    input,
    button("Refresh", refresh),
    exportButton("Export these", allMatches, "sessions.jsonl", problem),
  ];
  const element = h(
    "div.stack",
    h("header.row", h("h1", "Sessions"), controls),
    problem,
    results.element,
  );
  return { element, refresh };
}
