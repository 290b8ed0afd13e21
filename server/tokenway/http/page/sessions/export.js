// Saves trajectories as a JSONL file.

import { fill, h } from "../lib/dom.js";
import { parseExactly, write } from "../lib/json.js";
import { failure } from "../lib/states.js";
import { button } from "../lib/widgets.js";
import { allItems, ask } from "./routes.js";

async function save(sessions, fileName) {
  const lines = [];
  for await (const session of sessions) {
    // Exactly, since a loader takes a column's type from how its numbers are written.
    async function getPage(cursor) {
      const response = await ask(session, "/trajectories", { params: { cursor } });
      return Object.fromEntries(parseExactly(await response.text(), "The server's reply"));
    }
    for await (const trajectory of allItems(getPage))
      lines.push(new Blob([write(trajectory), "\n"]));
  }
  if (!lines.length) throw new Error("There is no trajectory to export.");
  const href = URL.createObjectURL(new Blob(lines, { type: "application/jsonl" }));
  h("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** `getSessions()` returns an iterable, which may be asynchronous. A failure goes into `problem`. */
export function exportButton(label, getSessions, fileName, problem) {
  const control = button(label, async () => {
    if (control.ariaBusy) return;
    Object.assign(control, { ariaBusy: true, textContent: "Exporting…" });
    fill(problem);
    await save(getSessions(), fileName).catch((error) => fill(problem, failure(error)));
    Object.assign(control, { ariaBusy: null, textContent: label });
  });
  return control;
}
