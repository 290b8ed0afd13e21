// The controls that choose sessions. What they hold is in the address.

import { fill, h } from "../lib/dom.js";
import { linkTo } from "../lib/route.js";
import { clipped } from "../lib/table.js";
import { select } from "../lib/widgets.js";
import { changeAddress, linkWith, params } from "./address.js";

const TYPING_PAUSE_MS = 250;
const CLOSED = [
  ["", "Open and closed"],
  ["false", "Open"],
  ["true", "Closed"],
];

/** As the server's routes take them. */
export function chosen() {
  const { search, group, key, closed } = params();
  return { search, group, key, closed };
}

export const isFiltered = () => Object.values(chosen()).some(Boolean);

export function filterControls(onChange) {
  const search = h("input", {
    type: "search",
    placeholder: "Search",
    ariaLabel: "Search sessions",
    maxLength: 1024,
  });
  const closed = select(CLOSED, { ariaLabel: "State" });
  const narrowings = h("div.row");
  let pause;

  search.oninput = () => {
    changeAddress({ search: search.value });
    clearTimeout(pause);
    pause = setTimeout(onChange, TYPING_PAUSE_MS);
  };
  closed.onchange = () => {
    changeAddress({ closed: closed.value });
    onChange();
  };

  function narrowing(label, name) {
    const value = chosen()[name];
    const link = { href: linkWith({ [name]: null }), ariaLabel: `Show every ${name}` };
    return value && h("a.narrowing", link, h("span.muted", label), clipped("span", value), "×");
  }

  /** Shows what the address has. */
  function update() {
    if (search.value !== (chosen().search ?? "")) search.value = chosen().search ?? "";
    closed.value = chosen().closed ?? "";
    fill(narrowings, narrowing("Group", "group") || null, narrowing("Key", "key") || null);
  }

  return { controls: [search, closed, narrowings], update };
}

/** A column that only an admin needs. */
export const keyColumn = {
  name: "Key",
  cell: ({ key }) => clipped("a", key, { href: linkWith({ key }) }),
};

export const groupLink = ({ group, key }, hasKeys) =>
  clipped("a", group, { href: linkTo("sessions", { group, key: hasKeys ? key : null }) });
