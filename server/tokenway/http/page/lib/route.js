// The part of the address after "#": a view's name and its parameters.

export function currentRoute() {
  const [view, query] = location.hash.slice(1).split("?");
  return { view, params: new URLSearchParams(query) };
}

/** The query for the parameters that have a value, with its "?". */
export function query(params) {
  const given = Object.entries(params).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export const linkTo = (view, params = {}) => `#${view}${query(params)}`;
