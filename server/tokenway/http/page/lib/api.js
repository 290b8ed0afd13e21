// Calls to the server, with the key.

import { askForKey, authorization, showRefusal } from "./key.js";
import { query } from "./route.js";

/** The folder of /ui, so that the page also works behind a proxy that adds a prefix. */
const ROOT = new URL(".", location.href);

export const urlOf = (path) => new URL(path, ROOT).href;

function send(path, { params = {}, body, method, signal, key } = {}) {
  return fetch(urlOf(path + query(params)), {
    method: method ?? (body === undefined ? "GET" : "POST"),
    headers: { "content-type": "application/json", ...authorization(key) },
    body,
    signal,
  }).catch((error) => {
    throw signal?.aborted ? error : new Error("The server cannot be reached.");
  });
}

async function isAccepted(key) {
  const response = await send("status", { key });
  if (!response.ok && response.status !== 401) throw await errorOf(response);
  return response.ok;
}

/**
 * `options` are `params`, `method`, `signal` and `body`, which is JSON text. On a 401 it asks for
 * a key and tries again; any other failure is thrown.
 */
export async function request(path, options) {
  for (;;) {
    const response = await send(path, options);
    if (response.ok) return response;
    if (response.status !== 401 || !(await askForKey(isAccepted))) throw await errorOf(response);
  }
}

/** The status, or null. Nobody has asked for it, so it interrupts nobody. */
export async function statusQuietly() {
  const response = await send("status").catch(() => null);
  if (response?.status === 401) showRefusal(isAccepted);
  return response?.ok ? response.json().catch(() => null) : null;
}

async function errorOf(response) {
  const reply = await response.json().catch(() => null);
  return new Error(reply?.error?.message ?? `The server answered with status ${response.status}.`);
}

export const getJson = async (path, options) => (await request(path, options)).json();

/** Yields the events of a chat stream, and throws if it fails or is cut off. */
export async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const cutOff = new Error("The connection was lost before the reply ended.");
  let pending = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) throw cutOff;
    const frames = (pending + value).split("\n\n");
    pending = frames.pop();
    for (const frame of frames) {
      if (frame === "data: [DONE]") return;
      const event = JSON.parse(frame.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
