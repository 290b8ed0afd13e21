// Finds out what the server offers, and shows the view that the address names.

import { getJson, statusQuietly } from "./lib/api.js";
import { startKeeping } from "./lib/kept.js";
import { showKey } from "./lib/key.js";
import { currentRoute } from "./lib/route.js";
import { Slot } from "./lib/states.js";
import { setUpTheme } from "./lib/theme.js";
import { playgroundView } from "./playground/view.js";
import { sessionsView } from "./sessions/view.js";
import { statusView } from "./status/view.js";
import { tokensView } from "./tokens/view.js";

const REFRESH_MS = 30_000;

/** Keys and models come and go while the page is open. */
function followStatus(views) {
  async function refresh() {
    const status = document.hidden ? null : await statusQuietly();
    if (status === null) return;
    showKey(status);
    for (const view of views) view.update?.(status);
  }

  addEventListener("focus", refresh);
  setInterval(refresh, REFRESH_MS);
}

/**
 * A view is an `element`. It may have `enter(params, signal)`, whose signal aborts when the view
 * is left, and `update(status)`. All stay in the document, so a reply goes on behind another view.
 */
function createViews(status) {
  const tokens = tokensView(status);
  const views = new Map([
    ["playground", playgroundView(status, tokens.open)],
    ["tokens", tokens],
    ["sessions", sessionsView(status)],
    ["status", statusView(status)],
  ]);
  let visit;

  function show() {
    const route = currentRoute();
    const name = views.has(route.view) ? route.view : "playground";
    for (const [other, view] of views) view.element.hidden = other !== name;
    for (const link of document.querySelectorAll(".top nav a")) {
      link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
      if (link.ariaCurrent) document.title = `${link.textContent} · tokenway`;
    }
    visit?.abort();
    visit = new AbortController();
    views.get(name).enter?.(route.params, visit.signal);
  }

  addEventListener("hashchange", show);
  show();
  return [...views.values()];
}

setUpTheme(document.querySelector("#theme"));
const content = new Slot(document.querySelector("main"));
content.load(async (signal) => {
  const status = await getJson("status", { signal });
  const views = createViews(status);
  showKey(status);
  followStatus(views);
  document.querySelector("#key").before(startKeeping());
  return views.map((view) => view.element);
});
