// A request as code to run elsewhere. The key is named, and never written out.

import { urlOf } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { pretty, write } from "../lib/json.js";
import { codeBlock, copyButton, openDialog } from "../lib/widgets.js";

const PYTHON = { indent: "    ", words: { true: "True", false: "False", null: "None" } };
const PRINT_STREAM = `for chunk in reply:
    for choice in chunk.choices:
        print(choice.delta.to_dict())`;
/** The SDK takes any other field in `extra_body`. */
const SDK_FIELDS = new Set(
  `model messages temperature top_p max_tokens seed stop stream reasoning_effort tools tool_choice
  response_format`.split(/\s+/),
);

/** The bytes of an image, which nobody reads. */
const LONG_DATA = /(;base64,[\w+/]{40})[\w+/=]{200,}/g;

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** The body is a here-document, since an argument cannot hold a long prompt. */
function curl(body, needsKey) {
  const words = [
    `curl ${shellWord(urlOf("v1/chat/completions"))}`,
    body.get("stream") === true && "--no-buffer",
    needsKey && '-H "Authorization: Bearer $TOKENWAY_KEY"',
    "-H 'Content-Type: application/json'",
    "--data-binary @- <<'JSON'",
  ];
  return `${words.filter(Boolean).join(" \\\n  ")}\n${pretty(body)}\nJSON\n`;
}

function python(body, needsKey) {
  const fields = [...body].filter(([name]) => SDK_FIELDS.has(name));
  const others = new Map([...body].filter(([name]) => !SDK_FIELDS.has(name)));
  if (others.size) fields.push(["extra_body", others]);
  const argument = ([name, value]) =>
    `    ${name}=${write(value, PYTHON).replaceAll("\n", "\n    ")},`;
  const key = needsKey ? 'os.environ["TOKENWAY_KEY"]' : '"unused"';
  return [
    ...(needsKey ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${JSON.stringify(urlOf("v1"))}, api_key=${key})`,
    "reply = client.chat.completions.create(",
    ...fields.map(argument),
    ")",
    body.get("stream") === true ? PRINT_STREAM : "print(reply.choices[0].message)",
    "",
  ].join("\n");
}

function section(name, code) {
  const shown = code.replace(LONG_DATA, "$1…");
  return h(
    "section.stack",
    { ariaLabel: name },
    h(
      "header.row",
      h("h3", name),
      shown !== code && h("small", "The copy has each image whole."),
      copyButton(`Copy as ${name}`, () => code),
    ),
    codeBlock(shown),
  );
}

/** `subject` is a sentence that says which request it is. */
export function showSnippets(subject, body, needsKey) {
  const advice = [" Set ", h("code", "TOKENWAY_KEY"), " to your key before you run it."];
  openDialog(
    "The request as code",
    h("p.muted", subject, needsKey && advice),
    section("curl", curl(body, needsKey)),
    section("Python", python(body, needsKey)),
  );
}
