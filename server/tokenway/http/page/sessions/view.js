// The Sessions view: the list, or the session that the address names.

import { fill, h } from "../lib/dom.js";
import { empty } from "../lib/states.js";
import { sessionList } from "./list.js";
import { sessionPage } from "./session.js";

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
  const list = sessionList();
  let open = null;

  function enter(params) {
    const [id, key] = [params.get("id"), params.get("key")];
    if (id === null) {
      open = null;
      fill(element, list.element);
      return list.refresh();
    }
    if (open?.id !== id || open.key !== key) {
      open = { id, key, ...sessionPage({ id, key }) };
      fill(element, open.element);
    }
    open.select(params);
  }

  return { element, enter };
}
