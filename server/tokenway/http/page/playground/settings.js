// The playground's settings, and the request that they make of a conversation.

import { h } from "../lib/dom.js";
import { parseExactly, parseObject, pretty } from "../lib/json.js";
import { button, field, select } from "../lib/widgets.js";

const STORED = "tokenway.settings";
const NUMBERS = {
  temperature: "Temperature",
  top_p: "Top p",
  top_k: "Top k",
  max_tokens: "Max tokens",
  seed: "Seed",
  thinking_token_budget: "Thinking budget",
};
const objectOf = (properties) => ({
  type: "object",
  properties,
  required: Object.keys(properties),
});
const EXAMPLES = {
  tools: [
    {
      type: "function",
      function: {
        name: "get_weather",
        description: "Get a city's weather.",
        parameters: objectOf({ city: { type: "string" } }),
      },
    },
  ],
  schema: objectOf({ answer: { type: "string" } }),
  more: { stop: ["\n\n"], min_p: 0.05 },
};

function jsonSection(title, name, hint, ...controls) {
  const editor = h("textarea.mono", { name, rows: 8, spellcheck: false, ariaLabel: title });
  function useExample() {
    editor.value = pretty(EXAMPLES[name]);
    editor.dispatchEvent(new Event("input", { bubbles: true }));
  }
  const footer = h("div.row", h("small", hint), button("Example", useExample, "quiet"));
  return h("details", h("summary", title), h("div.stack", editor, footer, controls));
}

function numberOf(text, label) {
  if (!Number.isFinite(Number(text))) throw new Error(`${label} must be a number.`);
  return /^-?[1-9]\d*$/.test(text) ? parseExactly(text, label) : Number(text);
}

export function settingsForm(models) {
  const withDefault = (name, ...values) => select([["", "Default"], ...values], { name });
  const numberField = ([name, label]) =>
    field(label, h("input", { name, inputMode: "decimal", placeholder: "Default" }));
  const form = h(
    "form.side.settings",
    { ariaLabel: "Settings", autocomplete: "off" },
    field(
      "Model",
      select(
        models.map(({ id }) => [id]),
        { name: "model" },
      ),
    ),
    field("System prompt", h("textarea", { name: "system", rows: 3 })),
    h(
      "div.pairs",
      field("Thinking", withDefault("thinking", ["true", "On"], ["false", "Off"])),
      field(
        "Effort",
        withDefault("effort", ["low", "Low"], ["medium", "Medium"], ["high", "High"]),
      ),
      Object.entries(NUMBERS).map(numberField),
    ),
    jsonSection(
      "Tools",
      "tools",
      "A list, as in a chat request.",
      field("Tool choice", withDefault("choice", ["required", "Required"], ["none", "None"])),
    ),
    jsonSection("Schema", "schema", "The answer is held to it."),
    jsonSection("Other fields", "more", "They join the request as they are."),
  );

  for (const [name, value] of JSON.parse(sessionStorage.getItem(STORED)) ?? []) {
    const control = form.elements[name];
    if (!control || (name === "model" && !models.some(({ id }) => id === value))) continue;
    control.value = value;
    if (value && control.closest("details")) control.closest("details").open = true;
  }
  form.oninput = () => sessionStorage.setItem(STORED, JSON.stringify([...new FormData(form)]));

  /** Returns a Map, and throws if a setting cannot be read. */
  function request(messages) {
    const read = (name, convert = (text) => text) => {
      const text = form.elements[name].value.trim();
      return text ? convert(text) : undefined;
    };
    const system = form.elements.system.value;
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
      response_format: read("schema", (text) => ({
        type: "json_schema",
        json_schema: { name: "answer", schema: parseExactly(text, "The schema") },
      })),
    };
    const more = read("more", (text) => parseObject(text, "The text in “Other fields”")) ?? [];
    const body = new Map(
      [...Object.entries(fields), ...more].filter(([, value]) => value !== undefined),
    );
    if ((body.get("n") ?? 1) !== 1)
      throw new Error("The playground shows one choice. Leave out `n`.");
    return body;
  }

  return { element: form, request };
}
