// Calls to the server, with the key.

import { askForKey, authorization } from "./key.js";
import { query } from "./route.js";

/** The folder of /ui, so that the page also works behind a proxy that adds a prefix. */
const ROOT = new URL(".", location.href);

export const urlOf = (path) => new URL(path, ROOT).href;

/** `body` is JSON text. On a 401 it asks for a key and tries again; any other failure is thrown. */
export async function request(path, { params = {}, body, method, signal } = {}) {
  for (;;) {
    const response = await fetch(urlOf(path + query(params)), {
      method: method ?? (body === undefined ? "GET" : "POST"),
      headers: { "content-type": "application/json", ...authorization() },
      body,
      signal,
    }).catch((error) => {
      throw signal?.aborted ? error : new Error("The server cannot be reached.");
    });
    if (response.ok) return response;
    if (response.status !== 401 || !(await askForKey())) throw await errorOf(response);
  }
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
