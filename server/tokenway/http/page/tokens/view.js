// The Tokens view: a request of any protocol, and what the model sees of it.

import { fill, h, isCtrlEnter } from "../lib/dom.js";
import { Editor } from "../lib/editor.js";
import { time } from "../lib/format.js";
import { parseObject, pretty, withFields } from "../lib/json.js";
import { keep, recall } from "../lib/kept.js";
import { generatingModels, ModelSelect } from "../lib/models.js";
import { linkTo } from "../lib/route.js";
import { empty, Slot } from "../lib/states.js";
import { button, field, focusPager, isConfirmed, pager, select } from "../lib/widgets.js";
import { explain, generate } from "./outcome.js";
import { PROTOCOLS } from "./protocols.js";
import { reportOf } from "./report.js";
import { Results } from "./results.js";

const example = (model) => ({
  model,
  messages: [
    { role: "system", content: "Answer in one sentence." },
    { role: "user", content: "Why is the sky blue?" },
  ],
  max_tokens: 64,
});

/** The controls. What they hold together is an `asked`, of `text`, `protocol` and `model`. */
function requestForm(status) {
  const value = pretty(example(generatingModels(status)[0]));
  const editor = new Editor("tokens.request", "The request in Tokens", { value });
  const names = Object.entries(PROTOCOLS).map(([id, { name }]) => [id, name]);
  const protocol = select([["", "Recognise it"], ...names]);
  const saved = recall("tokens.choices");
  const model = new ModelSelect(status, saved?.model, "The request's");
  protocol.value = saved?.protocol ?? "";
  const choices = () => ({ protocol: protocol.value, model: model.element.value });
  keep(() => [{ name: "tokens.choices", value: choices(), label: "The request in Tokens" }]);

  return {
    editor,
    model,
    fields: [
      h("div.pairs", field("Protocol", protocol), field("Model", model.element)),
      field("Request", editor.element),
    ],
    read: () => ({ text: editor.text, ...choices() }),
    put(asked) {
      editor.replace(asked.text);
      protocol.value = asked.protocol;
      model.choose(asked.model);
    },
  };
}

export function tokensView(status) {
  const form = requestForm(status);
  const results = new Results();
  const bar = h("div.row.result-bar");
  const content = new Slot(h("div.outcome"));
  const area = h("div.result", bar, content.element);
  /** Null while none is on the screen. */
  let shown = null;

  function drawBar() {
    const { all } = results;
    if (shown === null) {
      return fill(bar, all.length > 0 && button("Back to the last result", showLatest, "quiet"));
    }
    const place = all.indexOf(shown);
    const asked = form.read();
    const isStale = Object.keys(asked).some((name) => asked[name] !== shown.asked[name]);
    function go(to) {
      show(all[to]);
      focusPager(bar, to > place);
    }
    area.classList.toggle("outdated", isStale);
    fill(
      bar,
      pager("result", place, all.length, go),
      h("small", time(shown.outcome.time)),
      shown.isGenerated && button("Discard", discard, "quiet"),
      isStale &&
        h(
          "span.stale-note",
          { role: "status" },
          "This is the result of another request.",
          button("Bring that back", bringBack, "quiet"),
        ),
    );
  }

  function bringBack() {
    form.put(shown.asked);
    drawBar();
  }

  async function discard() {
    const result = shown;
    if (!(await isConfirmed("Discard this reply?", "It cannot be brought back.", "Discard it")))
      return;
    results.discard(result);
    showLatest();
  }

  function setShown(result) {
    shown = result;
    drawBar();
  }

  function show(result) {
    setShown(result);
    return content.load((signal) => reportOf(result.outcome, signal));
  }

  function showLatest() {
    if (results.all.length > 0) return show(results.all.at(-1));
    setShown(null);
    content.show(
      empty(
        "See what the model sees",
        "Paste the body of a request in any protocol, or open a reply from the playground.",
      ),
    );
  }

  /** In a narrow window the result is far below. Its notices must be seen, or else its tokens. */
  const reveal = () =>
    area.scrollIntoView({ block: area.querySelector(".notice") ? "start" : "end" });

  async function run(isGenerated) {
    const waiting = isGenerated ? ["Generating…", button("Stop", showLatest)] : undefined;
    const loading = content.load(async (signal) => {
      setShown(null);
      const asked = form.read();
      const pasted = parseObject(asked.text, "The request");
      const request = asked.model ? withFields(pasted, { model: asked.model }) : pasted;
      let outcome = await explain(request, asked.protocol, signal);
      const generates = isGenerated && !outcome.overflow;
      if (generates) outcome = await generate(request, outcome, signal);
      signal.throwIfAborted();
      const result = { asked, outcome, isGenerated: generates };
      results.add(result);
      setShown(result);
      return reportOf(outcome, signal);
    }, waiting);
    reveal();
    await loading;
    reveal();
  }

  form.editor.element.onkeydown = (event) => {
    if (isCtrlEnter(event)) run(false);
  };
  const request = h(
    "div.side.request",
    { oninput: drawBar },
    form.fields,
    h("div.row.hints", h("small.when-wide", "Ctrl+Enter shows the prompt."), form.editor.undo),
    h(
      "div.row",
      button("Show the prompt", () => run(false), "primary"),
      button("Generate a reply", () => run(true)),
    ),
  );
  let hasBegun = false;

  return {
    element: h("div.view.tokens", h("h1.unseen", "Tokens"), request, area),
    update: (latest) => form.model.update(latest),
    enter() {
      if (!hasBegun) showLatest();
      hasBegun = true;
    },
    /** Shows a chat request with the outcome that it has already had. */
    async open(body, outcome) {
      const result = { asked: { text: pretty(body), protocol: "", model: "" }, outcome };
      hasBegun = true;
      form.put(result.asked);
      results.add(result);
      location.hash = linkTo("tokens");
      await show(result);
      reveal();
    },
  };
}
