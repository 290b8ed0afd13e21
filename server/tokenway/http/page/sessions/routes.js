// The server's routes for a session, which is named by its `id` and its `key`.

import { request } from "../lib/api.js";
import { parseExactly } from "../lib/json.js";

/** `options` are those of `request`, and `below` is a route under the session's own. */
export const ask = ({ id, key }, below = "", { params, ...options } = {}) =>
  request(`sessions/${encodeURIComponent(id)}${below}`, { ...options, params: { key, ...params } });

/** The reply's `exactly(field)` gives that field with each number as it was written. */
export async function read(...route) {
  const text = await (await ask(...route)).text();
  const exactly = (field) => parseExactly(text, "The server's reply").get(field);
  return { ...JSON.parse(text), exactly };
}
