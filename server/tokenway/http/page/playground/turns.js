// The turns of a conversation. Each has an `element`, and its `message` for the next request.

import { fill, h, isCtrlEnter } from "../lib/dom.js";
import { count, duration, number } from "../lib/format.js";
import { failure } from "../lib/states.js";
import { badge, button, copyButton, field } from "../lib/widgets.js";

const turn = (role, title, ...content) =>
  h(`article.turn.${role}`, { ariaLabel: title }, h("h2", title), content);

export function userTurn(content, edit) {
  const actions = h("footer.row", button("Edit", edit, "quiet"));
  return {
    message: { role: "user", content },
    element: turn("user", "You", h("div.said", content), actions),
  };
}

export const resultTurn = (call, content) => ({
  message: { role: "tool", tool_call_id: call.id, content },
  element: turn("tool", `Result of ${call.name}`, h("div.said.mono", content)),
});

/** Asks for the result of each call. */
export function resultsForm(calls, send) {
  const inputs = calls.map(() => h("textarea.mono", { rows: 2, spellcheck: false }));
  function onsubmit(event) {
    event.preventDefault();
    send(calls.map((call, at) => resultTurn(call, inputs[at].value)));
  }
  function onkeydown(event) {
    if (isCtrlEnter(event)) submit.click();
  }
  const submit = h("button.primary", calls.length > 1 ? "Send the results" : "Send the result");
  return h(
    "form.results.card",
    { onsubmit, onkeydown },
    calls.map((call, at) =>
      field(`Result of ${call.name}`, inputs[at], calls.length > 1 && h("code.clipped", call.text)),
    ),
    h("div.row", submit, h("small.when-wide", "Ctrl+Enter")),
  );
}

/** Adds only what is new, so that a long reply stays cheap and a selection stays in place. */
function extend(element, text) {
  const node = element.firstChild ?? element.appendChild(new Text());
  if (text.length > node.length) node.appendData(text.slice(node.length));
}

function summary({ usage, finish, adjusted, isStopped, seconds, firstTokenSeconds }) {
  const figures = usage && [
    `${number(usage.prompt_tokens)} in`,
    `${number(usage.completion_tokens)} out`,
    `first token in ${duration(firstTokenSeconds)}`,
    `${count(Math.round(usage.completion_tokens / seconds), "token")}/s`,
  ];
  return [
    isStopped && badge("Stopped", "warn"),
    finish?.finish_reason === "length" && badge("Cut off at the token limit", "warn"),
    finish?.malformed && badge(`Malformed: ${finish.malformed.join(", ")}`, "bad"),
    adjusted.length > 0 && badge(`Adjusted: ${adjusted.join(", ")}`, "warn"),
    figures && h("small", figures.join(" · ")),
  ];
}

/** Call `update()` as the reply grows. */
export function replyTurn(reply, { again, showTokens }) {
  const thought = h("div.said");
  const thinking = h("details.thinking", { open: true }, h("summary", "Thinking"), thought);
  const answer = h("div.said.answer");
  const calls = h("div.stack");
  const ending = h("div.stack");
  const element = turn("assistant", reply.body.get("model"), thinking, answer, calls, ending);

  function update() {
    element.ariaBusy = !reply.isOver;
    thinking.hidden = !reply.reasoning;
    extend(thought, reply.reasoning);
    extend(answer, reply.content);
    reply.calls.forEach(({ name, text }, at) => {
      calls.children[at] ?? calls.append(h("div.call", h("strong", name), h("div.said.mono")));
      extend(calls.children[at].lastChild, text);
    });
    if (!reply.isOver) return;
    const actions = [
      reply.tokens.prompt && button("Show tokens", showTokens, "quiet"),
      reply.content !== "" && copyButton("Copy", () => reply.content, "quiet"),
      !reply.error && button("Regenerate", again, "quiet"),
    ];
    fill(
      ending,
      reply.error && failure(reply.error, again),
      h("footer.row", actions, summary(reply)),
    );
  }

  update();
  return {
    element,
    update,
    get message() {
      return reply.message;
    },
  };
}
