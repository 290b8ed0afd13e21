// The API key. It is kept for this tab only, and is sent in a header only. All else that the tab
// keeps or shows belongs to that key, and goes with it.

import { fill, h } from "./dom.js";
import { currentRoute, linkTo } from "./route.js";
import { failure } from "./states.js";
import { button, field, openDialog } from "./widgets.js";

const STORED = "tokenway.key";
const CHANGED = "tokenway.key.changed";
const control = document.querySelector("#key");
const REFUSED = new Error("The server did not accept that key.");
let inUse = sessionStorage.getItem(STORED);
let asking = null;
/** Null until the page has content. */
let status = null;
let wasDeclined = false;

function clearAllBut(key) {
  sessionStorage.clear();
  if (key !== null) sessionStorage.setItem(STORED, key);
}

// A view may have written something between the change of the key and the page's end.
if (sessionStorage.getItem(CHANGED)) clearAllBut(inUse);

/** False once the key has changed, which a page that comes back from the history may find. */
export const isKeyInUse = () => sessionStorage.getItem(STORED) === inUse;

export function authorization(key = inUse) {
  if (key === null) return {};
  // A header holds bytes, and the server compares those of UTF-8.
  return { authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` };
}

function startAfresh() {
  document.querySelector("main").replaceChildren();
  history.replaceState(null, "", linkTo(currentRoute().view)); // It may name a session.
  location.reload();
  return new Promise(() => {}); // No request of the old key may go on under the new one.
}

function changeTo(key) {
  clearAllBut(key);
  sessionStorage.setItem(CHANGED, "true");
  return startAfresh();
}

addEventListener("pageshow", () => isKeyInUse() || startAfresh());

/**
 * Resolves to whether to try again. Calls that fail together share one question, and polling does
 * not repeat one that was declined. `isAccepted(key)` asks the server.
 */
export async function askForKey(isAccepted) {
  showRefusal(isAccepted);
  return !wasDeclined && (asking ??= ask(isAccepted).finally(() => (asking = null)));
}

async function ask(isAccepted) {
  const input = h("input", { type: "password", required: true, maxLength: 8192, autofocus: true });
  const problem = h("div", inUse !== null && failure(REFUSED));
  const loss = status !== null && " Another key starts with an empty page.";
  let key;

  // The key is tried first, so that a slip of the finger clears nothing.
  async function onsubmit(event) {
    event.preventDefault();
    const typed = input.value.trim();
    try {
      if (!(await isAccepted(typed))) throw REFUSED;
      key = typed;
      input.closest("dialog").close();
    } catch (error) {
      fill(problem, failure(error));
      input.select();
    }
  }

  const hint = ["It is kept until you close this tab.", loss];
  const submit = h("button.primary", "Continue");
  const form = h("form.stack", { onsubmit }, problem, field("API key", input, hint), submit);
  await openDialog("This server needs a key", form);
  if (key === undefined) {
    wasDeclined = status !== null;
    return false;
  }
  if (key === inUse) {
    if (status !== null) showAccepted();
    return true;
  }
  if (inUse !== null || status !== null) return changeTo(key);
  clearAllBut(key);
  inUse = key;
  return true;
}

/** The header no longer names the key, and offers to ask for one. */
export function showRefusal(isAccepted) {
  if (status === null) return;
  const textContent = inUse === null ? "Key needed" : "Key refused";
  Object.assign(control, { hidden: false, textContent });
  control.classList.add("danger");
  control.onclick = () => {
    wasDeclined = false;
    askForKey(isAccepted);
  };
}

function showAccepted() {
  const { name } = status.key;
  wasDeclined = false;
  Object.assign(control, { hidden: !status.needs_key, textContent: `Key: ${name}` });
  control.classList.remove("danger");
  control.onclick = () =>
    openDialog(
      `Using the key ${name}`,
      h("p.muted", "Forgetting the key also clears this tab's chats, requests and settings."),
      button("Forget the key", () => changeTo(null), "danger"),
    );
}

/** `latest` is the server's status, which names the key. */
export function showKey(latest) {
  status = latest;
  showAccepted();
}
