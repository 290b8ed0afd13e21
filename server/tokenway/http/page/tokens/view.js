// The Tokens view: a request of any protocol, and what the model sees of it.

import { h, isCtrlEnter } from "../lib/dom.js";
import { parseObject, pretty, withFields } from "../lib/json.js";
import { linkTo } from "../lib/route.js";
import { empty, Slot } from "../lib/states.js";
import { button, field, select } from "../lib/widgets.js";
import { PROTOCOLS, recognise } from "./protocols.js";
import { generate, render, resultOf } from "./result.js";

const example = (model) => ({
  model,
  messages: [
    { role: "system", content: "Answer in one sentence." },
    { role: "user", content: "Why is the sky blue?" },
  ],
  max_tokens: 64,
});

export function tokensView(status) {
  const models = status.models.filter(({ purpose }) => purpose === "generate");
  const editor = h("textarea.mono", { spellcheck: false, value: pretty(example(models[0]?.id)) });
  const model = select([["", "The request's"], ...models.map(({ id }) => [id])]);
  const names = Object.entries(PROTOCOLS).map(([id, { name }]) => [id, name]);
  const chosen = select([["", "Recognise it"], ...names]);
  const result = new Slot(h("div.result"));

  const showNothing = () =>
    result.show(
      empty(
        "See what the model sees",
        "Paste the body of a request in any protocol, or open a reply from the playground.",
      ),
    );

  /** `getReply(protocol, body, signal)` is optional. */
  async function show(getReply, waiting) {
    await result.load(async (signal) => {
      const pasted = parseObject(editor.value, "The request");
      const body = model.value ? withFields(pasted, { model: model.value }) : pasted;
      const protocol = PROTOCOLS[chosen.value] ?? recognise(body);
      const rendered = await render(protocol, body, signal);
      return resultOf(protocol, rendered, await getReply?.(protocol, body, signal), signal);
    }, waiting);
    result.element.scrollIntoView({ block: "nearest" }); // In a narrow window it is far below.
  }

  editor.onkeydown = (event) => {
    if (isCtrlEnter(event)) show();
  };
  showNothing();
  const generating = ["Generating…", button("Stop", showNothing)];
  const request = h(
    "div.side.request",
    h("div.pairs", field("Protocol", chosen), field("Model", model)),
    field("Request", editor, "Ctrl+Enter shows the prompt."),
    h(
      "div.row",
      button("Show the prompt", () => show(), "primary"),
      button("Generate a reply", () => show(generate, generating)),
    ),
  );

  return {
    element: h("div.view.tokens", h("h1.unseen", "Tokens"), request, result.element),
    /** Shows a chat request with the reply that it has already had. */
    open(body, reply) {
      editor.value = pretty(body);
      chosen.value = model.value = "";
      location.hash = linkTo("tokens");
      show(() => reply);
    },
  };
}
