// The Playground view: a chat, the box to type in, and the settings.

import { fill, h, onceShown } from "../lib/dom.js";
import { keep, keepSoon, recall } from "../lib/kept.js";
import { generatingModels } from "../lib/models.js";
import { failure } from "../lib/states.js";
import { button } from "../lib/widgets.js";
import { isBlank, messageBox } from "./box.js";
import { Chats } from "./chats.js";
import { Conversation } from "./conversation.js";
import { imageShelf } from "./images.js";
import { tokenShelf } from "./reply.js";
import { requestOf } from "./request.js";
import { settingsForm } from "./settings.js";
import { showSnippets } from "./snippets.js";

function entriesOf(chats, draft) {
  const turns = chats.byWorth.flatMap((chat) => chat.turns.toReversed());
  const images = [draft, ...turns.flatMap((turn) => [turn, turn.edited])].flatMap(
    (turn) => turn?.images ?? [],
  );
  return [
    { name: "playground.draft", value: { ...draft }, label: "The message that you are writing" },
    ...chats.entries(),
    ...imageShelf.entries(images.map(({ id }) => id)),
    ...tokenShelf.entries(turns.filter(({ role }) => role === "assistant").map(({ id }) => id)),
  ];
}

/** After a click the turns move, and a double click's second would land on another button. */
function ignoreRepeat(event) {
  if (event.detail < 2 || !event.target.matches("button:not(.pager *)")) return;
  event.preventDefault();
  event.stopPropagation();
}

export function playgroundView(status, showTokens) {
  const settings = settingsForm(status);
  const draft = recall("playground.draft") ?? { role: "user", text: "", images: [] };
  const sendButton = button("Send", send, "primary");
  // They are two buttons, so that a click meant for one never does what the other does.
  const stopButton = button("Stop", stop);
  const box = messageBox(draft, "Message", send, stopButton, sendButton);
  const notice = h("div");
  const noModel = h("p.notice.warn", "This key may use no model that generates text.");

  function prepare(messages) {
    try {
      fill(notice);
      const values = settings.read();
      return { settings: values, body: requestOf(values, messages) };
    } catch (error) {
      fill(notice, failure(error));
      return null;
    }
  }

  function offerUndo(text, undo) {
    const control = button("Undo", () => {
      undo();
      box.input.focus();
    });
    fill(notice, h("div.notice", { role: "status" }, h("span", text), control));
  }

  /** The focus is never taken from someone who is typing, or is busy elsewhere. */
  function offerFocus(control) {
    const focused = document.activeElement;
    if (focused === document.body || (focused === box.input && !draft.text)) control.focus();
  }

  function onChange(hasOtherTurns) {
    const { isBusy } = conversation;
    if (document.activeElement === stopButton && !isBusy) box.input.focus();
    stopButton.hidden = !isBusy;
    sendButton.ariaDisabled = isBusy;
    if (hasOtherTurns) fill(notice);
    if (isBusy) offerFocus(box.input); // The control that asked for this reply may be gone.
    chats.draw();
    keepSoon();
  }

  const conversation = new Conversation({ prepare, onChange, offerUndo, offerFocus, showTokens });
  const chats = new Chats((chat) => {
    conversation.show(chat);
    if (!chat.root.chosen) box.input.focus();
  });

  function send() {
    if (isBlank(draft) || conversation.isBusy || !conversation.say({ ...draft })) return;
    Object.assign(draft, { text: "", images: [] });
    box.draw();
    box.input.focus();
  }

  function stop() {
    conversation.stop();
  }

  function showCode() {
    const next = conversation.nextMessages(isBlank(draft) ? null : draft);
    const messages = next ?? conversation.lastMessages();
    if (!messages) {
      fill(
        notice,
        h("p.notice", { role: "status" }, "Write a message first, and its code appears."),
      );
      return box.input.focus();
    }
    const subject = next
      ? "This is the request that you are about to send."
      : "This is the request for the last reply, with the present settings.";
    const asked = prepare(messages);
    if (asked) showSnippets(subject, asked.body, status.needs_key);
  }

  function update(latest) {
    status = latest;
    settings.model.update(status);
    noModel.hidden = generatingModels(status).length > 0;
  }

  const toggle = button(
    "Settings",
    () => {
      toggle.ariaExpanded = element.classList.toggle("shows-settings");
    },
    "quiet.when-narrow",
  );
  const toolbar = h(
    "div.row.toolbar",
    chats.controls,
    button("Get the code", showCode, "quiet"),
    toggle,
    h("small.when-wide", "Enter sends · Esc stops"),
  );
  const element = h(
    "div.view.playground",
    h("h1.unseen", "Playground"),
    conversation.element,
    h("div.composer", noModel, notice, box.element, toolbar),
    settings.element,
  );
  settings.element.oninput = () => notice.querySelector("[role=alert]")?.remove();
  element.addEventListener("click", ignoreRepeat, { capture: true });
  update(status);
  conversation.show(chats.current);
  onceShown(element, () => conversation.scrollToEnd());
  keep(() => entriesOf(chats, draft));

  const stopOnEscape = ({ key, target }) => key === "Escape" && !target.closest("dialog") && stop();
  return {
    element,
    update,
    enter: (params, signal) => addEventListener("keydown", stopOnEscape, { signal }),
  };
}
