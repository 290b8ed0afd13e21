// The address of the Sessions view, which holds all that was typed and chosen in it.

import { currentRoute, linkTo } from "../lib/route.js";

const [LAST_OVERVIEW, STAMP] = ["tokenway.overview", "tokenway.stamp"];

/** It has the event "change", since the browser sends none for `changeAddress`. */
export const addressEvents = new EventTarget();

export const params = () => Object.fromEntries(currentRoute().params);

/** The present address, with these parameters changed. */
export const linkWith = (changes) => linkTo("sessions", { ...params(), ...changes });

/** It adds no step to the history. */
export function changeAddress(changes) {
  history.replaceState(history.state, "", linkWith(changes));
  addressEvents.dispatchEvent(new Event("change"));
}

export const noteOverview = () => sessionStorage.setItem(LAST_OVERVIEW, location.hash);

export const lastOverview = () => sessionStorage.getItem(LAST_OVERVIEW) ?? linkTo("sessions");

/**
 * Each step of the history gets a stamp, which goes with the key. So Back shows nothing of an
 * earlier key, and a step without a stamp is a new one. If that comes from the page's header, it
 * leads on to the last search.
 */
export function settleAddress({ wasElsewhere }) {
  const stamp = sessionStorage.getItem(STAMP) ?? String(Math.random());
  sessionStorage.setItem(STAMP, stamp);
  let address = location.hash;
  if (history.state && history.state.stamp !== stamp) address = linkTo("sessions");
  if (!history.state && wasElsewhere && currentRoute().params.size === 0) address = lastOverview();
  history.replaceState({ stamp }, "", address);
}
