// Builds elements. A string always becomes a text node: nothing on the page parses markup.

/** `h("button.primary", { onclick }, "Send")`. Properties are optional, and so are children. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (rest[0]?.constructor === Object) Object.assign(element, rest.shift());
  return fill(element, rest);
}

/** Replaces the children. Lists are flattened, and null and false are left out. */
export function fill(element, ...children) {
  const fragment = new DocumentFragment();
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) fragment.append(child);
  }
  element.replaceChildren(fragment);
  return element;
}

/** An element can be scrolled only once it is on the screen. */
export function onceShown(element, act) {
  const observer = new ResizeObserver(() => {
    if (!element.checkVisibility()) return;
    observer.disconnect();
    act();
  });
  observer.observe(element);
}

export const isCtrlEnter = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey);
