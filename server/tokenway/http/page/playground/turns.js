// How each turn looks. `actions` has `versions` to show, and what the turn's buttons do.

import { fill, h, isCtrlEnter } from "../lib/dom.js";
import { count, duration, number } from "../lib/format.js";
import { failure } from "../lib/states.js";
import { badge, button, copyButton, field } from "../lib/widgets.js";
import { endingBadges, serversNotes } from "../tokens/report.js";
import { isBlank, messageBox } from "./box.js";
import { isUnanswered, wholeCalls } from "./history.js";
import { thumbnails } from "./images.js";
import { tokenShelf } from "./reply.js";

/** Tokens that arrive within less may have come in one piece, and tell no rate. */
const SHORTEST_RATE_SECONDS = 0.25;

const article = (role, title, ...content) =>
  h(`article.turn.${role}`, { ariaLabel: title }, h("h2", title), content);

/** An entry has a `name`, the `text` so far, `write(text)`, and perhaps a `hint`. */
function resultsForm(entries, send, ...buttons) {
  function resultField({ name, text, write, hint }) {
    const input = h("textarea.mono", { rows: 2, spellcheck: false, value: text });
    input.oninput = () => write(input.value);
    return field(`Result of ${name}`, input, hint && h("code.clipped", hint));
  }
  function onsubmit(event) {
    event.preventDefault();
    send();
  }
  function onkeydown(event) {
    if (isCtrlEnter(event)) submit.click();
  }
  const submit = h("button.primary", entries.length > 1 ? "Send the results" : "Send the result");
  return h(
    "form.results.card",
    { onsubmit, onkeydown },
    entries.map(resultField),
    h("div.row", submit, buttons, h("small.when-wide", "Ctrl+Enter")),
  );
}

/** Asks for the result of each call, and writes it into the call. */
export function callsForm(calls, send) {
  const entries = calls.map((call) => ({
    name: call.name,
    text: call.result,
    write: (text) => (call.result = text),
    hint: calls.length > 1 && call.text,
  }));
  return resultsForm(entries, send);
}

/** For the turns that the user writes. `edited` is a copy of one, to write into. */
const WRITTEN = {
  user: {
    title: () => "You",
    copy: ({ role, text, images }) => ({ role, text, images }),
    shown: ({ text, images }) => [thumbnails(images), text !== "" && h("div.said", text)],
    editor(edited, send, cancel) {
      const sendAny = () => isBlank(edited) || send();
      const submit = button("Send", sendAny, "primary");
      submit.ariaLabel = "Send the edit";
      return messageBox(edited, "Edited message", sendAny, cancel, submit).element;
    },
  },
  tool: {
    title: ({ results }) => `Result of ${[...new Set(results.map(({ name }) => name))].join(", ")}`,
    copy: ({ role, results }) => ({ role, results: structuredClone(results) }),
    shown: ({ results }) =>
      results.map(({ text }) => h("div.said.mono", text || h("small", "Empty"))),
    editor({ results }, send, cancel) {
      const entries = results.map((own) => ({ ...own, write: (text) => (own.text = text) }));
      return resultsForm(entries, send, cancel);
    },
  },
};

/** An edit is in `turn.edited` until it is sent, also after Cancel. The turn's own text stays. */
function writtenTurn(turn, actions) {
  const kind = WRITTEN[turn.role];
  const [controls, content] = [h("div.row.controls"), h("div.stack.content")];
  const element = article(turn.role, kind.title(turn), controls, content);

  function setEditing(isEditing) {
    turn.isEditing = isEditing;
    turn.edited ??= kind.copy(turn);
    if (!isEditing && JSON.stringify(turn.edited) === JSON.stringify(kind.copy(turn))) {
      delete turn.edited;
    }
    update();
    const input = content.querySelector("textarea");
    input?.setSelectionRange(input.value.length, input.value.length);
    (input ?? controls.lastChild).focus();
  }

  function send() {
    if (!actions.replace(turn.edited)) return;
    delete turn.edited;
    delete turn.isEditing;
  }

  function update() {
    const cancel = button("Cancel", () => setEditing(false));
    const edit = button(turn.edited ? "Resume the edit" : "Edit", () => setEditing(true), "quiet");
    fill(controls, actions.versions, !turn.isEditing && edit);
    fill(content, turn.isEditing ? kind.editor(turn.edited, send, cancel) : kind.shown(turn));
  }

  update();
  return { element };
}

/** Adds only what is new, so that a long reply stays cheap and a selection stays in place. */
function extend(element, text) {
  const node = element.firstChild ?? element.appendChild(new Text());
  if (text.length > node.length) node.appendData(text.slice(node.length));
}

function figures({ sizes, seconds, firstTokenSeconds }) {
  if (!sizes) return null;
  const rate = (sizes.output - 1) / (seconds - firstTokenSeconds);
  const parts = [
    `${number(sizes.input)} in`,
    `${number(sizes.output)} out`,
    `first token in ${duration(firstTokenSeconds)}`,
    seconds - firstTokenSeconds >= SHORTEST_RATE_SECONDS &&
      `${count(Number(rate.toPrecision(2)), "token")}/s`,
  ];
  return h("small", parts.filter(Boolean).join(" · "));
}

function ending(reply, { versions, again, showTokens }) {
  const { state, content, calls } = reply;
  return [
    serversNotes(reply),
    state === "failed" && failure(new Error(reply.error), again),
    isUnanswered(reply) &&
      h("small", "Later requests leave out the message above, which got no answer."),
    wholeCalls(reply).length < calls.length &&
      h("small", "The last call did not reach its end, so later requests leave it out."),
    h(
      "footer.row",
      versions,
      tokenShelf.get(reply.id) && button("Show tokens", showTokens, "quiet"),
      content !== "" && copyButton("Copy", () => content, "quiet"),
      state !== "failed" && button("Regenerate", again, "quiet"),
      state === "stopped" && badge("Stopped", "warn"),
      state === "interrupted" && badge("Stopped by a reload", "warn"),
      endingBadges(reply),
      figures(reply),
    ),
  ];
}

/** Call `update()` as the reply grows. */
function replyTurn(reply, actions) {
  const thought = h("div.said");
  const thinking = h("details.thinking", { open: true }, h("summary", "Thinking"), thought);
  const answer = h("div.said.answer");
  const [calls, end] = [h("div.stack"), h("div.stack.ending")];
  const element = article("assistant", reply.model, thinking, answer, calls, end);

  function update() {
    if (end.hasChildNodes()) return;
    element.ariaBusy = reply.state === "running";
    element.ariaLabel = reply.model;
    element.firstChild.textContent = reply.model;
    thinking.hidden = !reply.reasoning;
    answer.hidden = !reply.content;
    extend(thought, reply.reasoning);
    extend(answer, reply.content);
    reply.calls.forEach(({ name, text }, at) => {
      calls.children[at] ?? calls.append(h("div.call", h("strong", name), h("div.said.mono")));
      extend(calls.children[at].lastChild, text);
    });
    if (reply.state === "running") return;
    calls.children[wholeCalls(reply).length]?.classList.add("unfinished");
    fill(end, ending(reply, actions));
  }

  update();
  return { element, update };
}

export const turnView = (turn, actions) =>
  turn.role === "assistant" ? replyTurn(turn, actions) : writtenTurn(turn, actions);
