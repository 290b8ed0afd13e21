// The Playground view: a conversation, the box to type in, and the settings.

import { fill, h } from "../lib/dom.js";
import { empty, failure } from "../lib/states.js";
import { button } from "../lib/widgets.js";
import { Conversation } from "./conversation.js";
import { settingsForm } from "./settings.js";
import { showSnippets } from "./snippets.js";

export function playgroundView(status, showTokens) {
  const models = status.models.filter(({ purpose }) => purpose === "generate");
  if (!models.length) {
    return {
      element: empty("No model to chat with", "This key may use no model that generates text."),
    };
  }
  const settings = settingsForm(models);
  const input = h("textarea", { ariaLabel: "Message", placeholder: "Write a message", rows: 1 });
  const problem = h("div");
  const action = button("Send", () => (conversation.isBusy ? stop() : send()), "primary");

  function request(messages) {
    try {
      fill(problem);
      return settings.request(messages);
    } catch (error) {
      fill(problem, failure(error));
    }
  }

  function edit(text) {
    input.value = text;
    input.focus();
  }

  /** The focus is never taken from someone who is typing, or is busy elsewhere. */
  function offerFocus(control) {
    const focused = document.activeElement;
    if (focused === document.body || (focused === input && !input.value)) control.focus();
  }

  function onChange(isBusy) {
    action.textContent = isBusy ? "Stop" : "Send";
    if (isBusy) offerFocus(input); // The control that asked for this reply may be gone.
  }

  const conversation = new Conversation({ request, edit, showTokens, offerFocus, onChange });

  function send() {
    if (input.value.trim() && !conversation.isBusy && conversation.say(input.value)) edit("");
  }

  function stop() {
    if (conversation.isBusy) conversation.reply.stop();
  }

  /** The request that is about to be sent, or else the last one, with the present settings. */
  function showCode() {
    const draft = input.value || (conversation.reply ? null : "Hello");
    const body = request(
      draft
        ? [...conversation.messages(), { role: "user", content: draft }]
        : conversation.messages(-1),
    );
    if (body) showSnippets(body, status.needs_key);
  }

  function clear() {
    conversation.cut(0);
    input.focus();
  }

  input.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  };
  const toggle = button(
    "Settings",
    () => {
      toggle.ariaExpanded = element.classList.toggle("shows-settings");
    },
    "quiet.when-narrow",
  );
  const composer = h(
    "div.composer",
    problem,
    h("div.box", input, action),
    h(
      "div.row",
      button("New chat", clear, "quiet"),
      button("Get the code", showCode, "quiet"),
      toggle,
      h("small.when-wide", "Enter sends · Shift+Enter adds a line · Esc stops"),
    ),
  );
  const element = h(
    "div.view.playground",
    h("h1.unseen", "Playground"),
    conversation.element,
    composer,
    settings.element,
  );
  const stopOnEscape = ({ key, target }) => key === "Escape" && !target.closest("dialog") && stop();
  return {
    element,
    enter: (params, signal) => addEventListener("keydown", stopOnEscape, { signal }),
  };
}
