// Small pieces that several views use.

import { h } from "./dom.js";

export const button = (label, onclick, kind) =>
  h(kind ? `button.${kind}` : "button", { type: "button", onclick }, label);

export const badge = (text, tone) => h(tone ? `span.badge.${tone}` : "span.badge", text);

export const field = (label, control, hint) =>
  h("div.field", h("label", h("span", label), control), hint && h("small", hint));

/** `options` are pairs of a value and its label. */
export const select = (options, properties = {}) =>
  h(
    "select",
    properties,
    options.map(([value, label = value]) => h("option", { value }, label)),
  );

/** "‹ 2 of 3 ›" for a `noun` of which there are several. `go(place)` counts from 0. */
export function pager(noun, place, total, go) {
  const step = (sign, name, to) =>
    Object.assign(
      button(sign, () => go(to), "quiet"),
      {
        ariaLabel: `${name} ${noun}`,
        title: `${name} ${noun}`,
        disabled: to < 0 || to >= total,
      },
    );
  return (
    total > 1 &&
    h(
      "span.pager",
      step("‹", "Previous", place - 1),
      `${place + 1} of ${total}`,
      step("›", "Next", place + 1),
    )
  );
}

/** After a pager was drawn anew, gives the focus back to the arrow that was used. */
export function focusPager(container, wentOn) {
  const arrows = [...container.querySelectorAll(".pager button:enabled")];
  arrows.at(wentOn ? -1 : 0)?.focus();
}

/** The server's sentences quote names between backticks. */
export const withCode = (text) =>
  text.split(/`([^`]+)`/).map((part, at) => (at % 2 ? h("code", part) : part));

export const codeBlock = (text) => h("pre.code", { tabIndex: 0 }, text);

/** A list of names and values, without those that have no value. */
export const facts = (values) =>
  h(
    "dl.facts",
    Object.entries(values)
      .filter(([, value]) => value != null && value !== false)
      .map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );

/** Its content is made when it is first opened. */
export function disclosure(summary, make) {
  const details = h("details", h("summary", summary));
  details.addEventListener("toggle", () => details.append(make()), { once: true });
  return details;
}

/** Resolves, once it is closed, to the value of the form's button that closed it. */
export function openDialog(title, ...content) {
  const close = button("Close", () => dialog.close(), "quiet");
  const dialog = h("dialog", { ariaLabel: title }, h("header.row", h("h2", title), close), content);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue);
    };
  });
}

/** Resolves to whether the user goes on with an `action` that cannot be undone. */
export async function isConfirmed(question, warning, action) {
  const yes = h("button.danger", { value: "yes" }, action);
  const form = h("form.stack", { method: "dialog" }, h("p", warning), yes);
  return (await openDialog(question, form)) === "yes";
}

export function copyButton(label, getText, kind) {
  const control = button(label, copy, kind);

  // navigator.clipboard is missing on plain HTTP, which is how most model servers are reached.
  function copy() {
    document.oncopy = (event) => {
      event.clipboardData.setData("text/plain", getText());
      event.preventDefault();
    };
    control.textContent = document.execCommand("copy") ? "Copied" : "Copying is blocked";
    document.oncopy = null;
    setTimeout(() => (control.textContent = label), 1500);
  }

  return control;
}
