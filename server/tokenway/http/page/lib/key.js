// The API key. It is kept for this tab only, and is sent in a header only.

import { h } from "./dom.js";
import { button, field, openDialog } from "./widgets.js";

const STORED = "tokenway.key";
let asking = null;

export function authorization() {
  const key = sessionStorage.getItem(STORED);
  if (key === null) return {};
  // A header holds bytes, and the server compares those of UTF-8.
  return { authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` };
}

/** Resolves to whether a key was given. Calls that fail together share one question. */
export function askForKey() {
  asking ??= ask().finally(() => (asking = null));
  return asking;
}

async function ask() {
  const wasRefused = sessionStorage.getItem(STORED) !== null;
  sessionStorage.removeItem(STORED);
  const input = h("input", { type: "password", required: true, maxLength: 8192, autofocus: true });
  const form = h(
    "form.stack",
    { method: "dialog" },
    wasRefused && h("p.notice.bad", { role: "alert" }, "The server did not accept that key."),
    field("API key", input, "It is kept until you close this tab."),
    h("button.primary", { value: "given" }, "Continue"),
  );
  if ((await openDialog("This server needs a key", form)) !== "given") return false;
  sessionStorage.setItem(STORED, input.value.trim());
  return true;
}

export function showKey(control, name) {
  function forget() {
    sessionStorage.clear();
    location.reload(); // What is on the page belongs to that key.
  }

  control.hidden = false;
  control.textContent = `Key: ${name}`;
  control.onclick = () =>
    openDialog(
      `Using the key ${name}`,
      h("p.muted", "Forgetting the key also clears the playground."),
      button("Forget the key", forget),
    );
}
