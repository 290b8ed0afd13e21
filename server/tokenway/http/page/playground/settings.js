// The form with the playground's settings.

import { h } from "../lib/dom.js";
import { Editor } from "../lib/editor.js";
import { pretty } from "../lib/json.js";
import { keep, recall } from "../lib/kept.js";
import { ModelSelect } from "../lib/models.js";
import { button, field, select } from "../lib/widgets.js";
import { NUMBERS } from "./request.js";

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
  schema: { name: "answer", schema: objectOf({ answer: { type: "string" } }) },
  more: { stop: ["\n\n"], min_p: 0.05 },
};

/** A closed section still counts, so its title says when it is set. */
function jsonSection(title, name, hint, ...controls) {
  const properties = { name, rows: 8, ariaLabel: title, placeholder: " " };
  const editor = new Editor(`playground.${name}`, `The text in “${title}”`, properties);
  const example = button("Example", () => editor.replace(pretty(EXAMPLES[name])), "quiet");
  const footer = h("div.row.hints", h("small", hint), editor.undo, example);
  return h(
    "details",
    { open: editor.text !== "" },
    h("summary", title),
    h("div.stack", editor.element, footer, controls),
  );
}

/** `read()` gives the settings, as the text of each by its name. */
export function settingsForm(status) {
  const saved = recall("playground.settings") ?? {};
  const model = new ModelSelect(status, saved.model);
  model.element.name = "model";
  const withDefault = (name, ...values) => select([["", "Default"], ...values], { name });
  const numberField = ([name, label]) =>
    field(label, h("input", { name, inputMode: "decimal", placeholder: "Default" }));
  const form = h(
    "form.side.settings",
    { ariaLabel: "Settings", autocomplete: "off" },
    field("Model", model.element),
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
      "As in a chat request.",
      field(
        "Tool choice",
        withDefault("choice", ["required", "Required"], ["none", "None"]),
        "After a result, the model may answer.",
      ),
    ),
    jsonSection("Schema", "schema", "It binds the answer."),
    jsonSection("Other fields", "more", "They join the request."),
  );

  const controls = [...form.elements].filter(({ name }) => name);
  const valuesOf = (some) => Object.fromEntries(some.map(({ name, value }) => [name, value]));
  const plain = controls.filter(({ name }) => !(name in EXAMPLES)); // An editor keeps its own.
  for (const control of plain) control.value = saved[control.name] || control.value;
  keep(() => [{ name: "playground.settings", value: valuesOf(plain), label: "The settings" }]);

  return { element: form, model, read: () => valuesOf(controls) };
}
