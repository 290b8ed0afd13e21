// The Sessions view: the chosen sessions, or the one that the address names.

import { fill, h } from "../lib/dom.js";
import { currentRoute } from "../lib/route.js";
import { empty } from "../lib/states.js";
import { lastOverview, params, settleAddress } from "./address.js";
import { overviewPage } from "./overview.js";
import { sessionPage } from "./session.js";

function recordingIsOff() {
  const flag = h("code", "--record sessions");
  const advice = ["Start the server with ", flag, " to keep each call's exact tokens."];
  return empty("Recording is off", advice);
}

export function sessionsView(status) {
  const element = h("div.view.sheet.wide");
  const overview = overviewPage();
  let open = null;
  let wasElsewhere = false;
  let visit;

  function show() {
    const { id, key = null } = params();
    const hasKeys = status.needs_key && status.key.admin;
    if (status.record === "off") {
      open = null;
      fill(element, recordingIsOff());
    } else if (id === undefined) {
      open = null;
      if (element.firstChild !== overview.element) fill(element, overview.element);
      overview.enter(hasKeys, visit);
    } else {
      if (wasElsewhere || open?.id !== id || open.key !== key) {
        open = { id, key, ...sessionPage({ id, key }, { hasKeys, back: lastOverview() }) };
        fill(element, open.element);
      }
      open.select(currentRoute().params);
    }
  }

  function enter(_, signal) {
    visit = signal;
    signal.onabort = () => (wasElsewhere = currentRoute().view !== "sessions");
    settleAddress({ wasElsewhere });
    show();
  }

  /** The server may have been started again with another --record. */
  function update(latest) {
    const hasChanged = latest.record !== status.record;
    status = latest;
    if (hasChanged && visit?.aborted === false) show();
  }

  return { element, enter, update };
}
