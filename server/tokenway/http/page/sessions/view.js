// The Sessions view: the chosen sessions, or the one that the address names.

import { fill, h } from "../lib/dom.js";
import { currentRoute, linkTo } from "../lib/route.js";
import { empty } from "../lib/states.js";
import { overviewPage } from "./overview.js";
import { sessionPage } from "./session.js";

const LAST_OVERVIEW = "tokenway.overview";

const lastOverview = () => sessionStorage.getItem(LAST_OVERVIEW) ?? linkTo("sessions");

export function sessionsView(status) {
  if (status.record === "off") {
    const advice = [
      "Start the server with ",
      h("code", "--record sessions"),
      " to keep each call's exact tokens.",
    ];
    return { element: empty("Recording is off", advice) };
  }
  const element = h("div.view.sheet.wide");
  const hasKeys = status.needs_key && status.key.admin;
  const overview = overviewPage(hasKeys, () =>
    sessionStorage.setItem(LAST_OVERVIEW, location.hash),
  );
  let open = null;
  let wasElsewhere = false;

  function enter(params, signal) {
    // The link in the page's header leads back to the search. Back and Forward have a state.
    const resumes = wasElsewhere && params.size === 0 && history.state === null;
    history.replaceState({}, "", resumes ? lastOverview() : location.hash);
    const [id, key] = [params.get("id"), params.get("key")];
    if (id === null) {
      open = null;
      if (element.firstChild !== overview.element) fill(element, overview.element);
      overview.enter(signal);
    } else {
      if (wasElsewhere || open?.id !== id || open.key !== key) {
        open = { id, key, ...sessionPage({ id, key }, { hasKeys, back: lastOverview() }) };
        fill(element, open.element);
      }
      open.select(params);
    }
    signal.onabort = () => (wasElsewhere = currentRoute().view !== "sessions");
  }

  return { element, enter };
}
