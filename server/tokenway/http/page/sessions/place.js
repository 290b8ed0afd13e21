// Where the reader was in a list. It is kept for the tab, so that it outlasts Back and a reload.

const STORED = "tokenway.places";
const MOST_PLACES = 20;

const scroller = () => document.querySelector("main");
const topOf = (row) => row.getBoundingClientRect().top - scroller().getBoundingClientRect().top;
const stored = () => new Map(JSON.parse(sessionStorage.getItem(STORED)));

export const TOP = { rows: 0, scrolled: 0 };

/** It has the number of `rows` that were shown, and the `name` of the one at the top, if any. */
export const placeHere = () => stored().get(location.hash) ?? TOP;

export function notePlace(list) {
  if (!list.isConnected) return; // As when the key is forgotten, and the storage is to stay empty.
  const rows = [...list.querySelectorAll("[data-name]")];
  const top = rows.findLast((row) => topOf(row) <= 0);
  const places = stored();
  places.delete(location.hash);
  places.set(location.hash, {
    rows: rows.length,
    scrolled: scroller().scrollTop,
    // New rows come in at the start, so only a row's name finds it again.
    ...(top && { name: top.dataset.name, offset: topOf(top) }),
  });
  sessionStorage.setItem(STORED, JSON.stringify([...places].slice(-MOST_PLACES)));
}

/** Goes to that place, and from then on notes where the reader goes. */
export function keepPlace(list, { name, offset, scrolled }, signal) {
  const row = name && list.querySelector(`[data-name="${CSS.escape(name)}"]`);
  scroller().scrollTop = row ? scroller().scrollTop + topOf(row) - offset : scrolled;
  scroller().addEventListener("scroll", () => notePlace(list), { signal, passive: true });
  notePlace(list);
}
