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
