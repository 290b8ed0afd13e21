// The chat request that the settings make of some messages.

import { parseExactly, parseObject, withFields } from "../lib/json.js";

export const NUMBERS = {
  temperature: "Temperature",
  top_p: "Top p",
  top_k: "Top k",
  max_tokens: "Max tokens",
  seed: "Seed",
  thinking_token_budget: "Thinking budget",
};

function numberOf(text, label) {
  if (!Number.isFinite(Number(text))) throw new Error(`${label} must be a number.`);
  return /^-?[1-9]\d*$/.test(text) ? parseExactly(text, label) : Number(text);
}

/** People paste a whole `response_format` too. The server tells a bare schema from a named one. */
function formatOf(text) {
  const pasted = parseExactly(text, "The schema");
  const isWhole =
    pasted instanceof Map && ["json_schema", "json_object"].includes(pasted.get("type"));
  return isWhole ? pasted : { type: "json_schema", json_schema: pasted };
}

/** A demand for a call holds for one reply. Were it kept, no result would lead to an answer. */
function letAnswer(body) {
  for (const name of ["tool_choice", "function_call"]) {
    const choice = body.get(name);
    const type = choice instanceof Map ? choice.get("type") : choice;
    if (type === "allowed_tools") {
      const inner = choice.get(type);
      if (inner instanceof Map) choice.set(type, withFields(inner, { mode: "auto" }));
      else choice.set("mode", "auto");
    } else if (type !== "none" && type !== "auto") {
      body.delete(name);
    }
  }
}

/** Returns a Map, and throws if a setting cannot be read. */
export function requestOf(settings, messages) {
  const read = (name, convert = (text) => text) => {
    const text = settings[name].trim();
    return text ? convert(text) : undefined;
  };
  const { system } = settings;
  const numbers = Object.entries(NUMBERS).map(([name, label]) => [
    name,
    read(name, (text) => numberOf(text, label)),
  ]);
  const fields = {
    model: read("model"),
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    ...Object.fromEntries(numbers),
    enable_thinking: read("thinking", JSON.parse),
    reasoning_effort: read("effort"),
    tools: read("tools", (text) => parseExactly(text, "The list of tools")),
    tool_choice: read("choice"),
    response_format: read("schema", formatOf),
  };
  const more = parseObject(read("more") ?? "{}", "The text in “Other fields”");
  if (more.has("messages")) {
    throw new Error("The chat makes the `messages`. Paste a whole request into Tokens.");
  }
  if ((more.get("n") ?? 1) !== 1) {
    throw new Error("The playground shows one choice. Leave out `n`.");
  }
  const body = new Map(
    [...Object.entries(fields), ...more].filter(([, value]) => value !== undefined),
  );
  if (messages.at(-1).role === "tool") letAnswer(body);
  return body;
}
