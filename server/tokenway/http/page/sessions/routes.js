// The server's routes for a session, which is named by its `id` and its `key`.

import { request } from "../lib/api.js";

/** `options` are those of `request`, and `below` is a route under the session's own. */
export const ask = ({ id, key }, below = "", { params, ...options } = {}) =>
  request(`sessions/${encodeURIComponent(id)}${below}`, { ...options, params: { key, ...params } });

export const read = async (...route) => (await ask(...route)).json();

/** Yields the items of all pages. `getPage(cursor)` resolves to one. */
export async function* allItems(getPage) {
  let page = { has_more: true };
  while (page.has_more) {
    page = await getPage(page.next_cursor);
    yield* page.data;
  }
}
