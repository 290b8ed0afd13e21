// What a request tells the model of a chat's turns. A turn is plain data, by its `role`:
//
//   user       `text`, and `images`, each with an `id` and a `name`
//   tool       `results`, each with the `id` and the `name` of its call, and its `text`
//   assistant  as reply.js makes it

import { urlOfImage } from "./images.js";

/** Of a reply that did not reach its end, the last call may lack its own. */
export function wholeCalls({ calls, state, isCutOff }) {
  return state === "ended" && !isCutOff ? calls : calls.slice(0, -1);
}

/** Whether it failed before the model wrote anything. What it answers may be the cause. */
export const isUnanswered = ({ state, content, reasoning, calls }) =>
  state === "failed" && !content && !reasoning && calls.length === 0;

function userMessages({ text, images }) {
  const urls = images.map(urlOfImage).filter(Boolean);
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  if (text) parts.push({ type: "text", text });
  return [{ role: "user", content: urls.length ? parts : text }];
}

const toolMessages = ({ results }) =>
  results.map(({ id, text }) => ({ role: "tool", tool_call_id: id, content: text }));

function assistantMessages(reply) {
  const { content, reasoning } = reply;
  const calls = wholeCalls(reply).map(({ id, name, isCustom, text }) =>
    isCustom
      ? { id, type: "custom", custom: { name, input: text } }
      : { id, type: "function", function: { name, arguments: text } },
  );
  if (!content && !reasoning && !calls.length) return [];
  return [
    {
      role: "assistant",
      content,
      reasoning_content: reasoning || undefined,
      tool_calls: calls.length ? calls : undefined,
    },
  ];
}

export function messagesOf(turns) {
  const messages = [];
  let asked = [];
  for (const turn of turns) {
    if (turn.role === "assistant") {
      if (!isUnanswered(turn)) messages.push(...asked, ...assistantMessages(turn));
      asked = [];
    } else {
      asked.push(...(turn.role === "user" ? userMessages(turn) : toolMessages(turn)));
    }
  }
  return messages.concat(asked);
}
