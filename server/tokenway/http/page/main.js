// Finds out what the server offers, and shows the view that the address names.

import { getJson } from "./lib/api.js";
import { showKey } from "./lib/key.js";
import { currentRoute } from "./lib/route.js";
import { Slot } from "./lib/states.js";
import { setUpTheme } from "./lib/theme.js";
import { playgroundView } from "./playground/view.js";
import { sessionsView } from "./sessions/view.js";
import { statusView } from "./status/view.js";
import { tokensView } from "./tokens/view.js";

/**
 * A view is an `element` and an optional `enter(params, signal)`, whose signal aborts when the
 * view is left. All stay in the document, so a conversation outlasts a look at its tokens.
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
  return [...views.values()].map((view) => view.element);
}

setUpTheme(document.querySelector("#theme"));
const content = new Slot(document.querySelector("main"));
content.load(async (signal) => {
  const status = await getJson("status", { signal });
  if (status.needs_key) showKey(document.querySelector("#key"), status.key.name);
  return createViews(status);
});
