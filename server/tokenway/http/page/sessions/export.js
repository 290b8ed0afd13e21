// Saves the file of trajectories that the server makes.

import { request } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { failure } from "../lib/states.js";
import { button } from "../lib/widgets.js";

/** Resolves to the server's counts. */
async function save(params, fileName, signal) {
  const response = await request("export", { params, signal });
  const file = await response.blob().catch(() => {
    throw new Error("The export did not arrive whole, so nothing was saved.");
  });
  const href = URL.createObjectURL(file);
  h("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
  return response.headers.get("x-tokenway-export");
}

/** `getParams()` returns those of `GET /export`. What becomes of it is said in `outcome`. */
export function exportControl(label, getParams, fileName) {
  const outcome = h("div");
  const notice = (selector, text, action) =>
    h(selector, { role: "status" }, h("span", text), action);

  async function run() {
    const running = new AbortController();
    const cancel = button("Cancel", () => running.abort());
    control.disabled = true;
    fill(outcome, notice("div.notice", "The server is making the file…", cancel));
    try {
      const counts = await save(getParams(), fileName, running.signal);
      const close = button("Dismiss", dismiss, "quiet");
      fill(outcome, notice("div.notice.good", `Exported ${fileName} (${counts}).`, close));
    } catch (error) {
      fill(outcome, !running.signal.aborted && failure(error));
    }
    control.disabled = false;
  }

  const control = button(label, run);
  const dismiss = () => control.disabled || fill(outcome);
  return { control, outcome, dismiss };
}
