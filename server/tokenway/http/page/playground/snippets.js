// A request as code to run elsewhere. The key is named, and never written out.

import { urlOf } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { pretty, write } from "../lib/json.js";
import { codeBlock, copyButton, openDialog } from "../lib/widgets.js";

const PYTHON = { indent: "    ", words: { true: "True", false: "False", null: "None" } };
/** The SDK takes any other field in `extra_body`. */
const SDK_FIELDS = new Set(
  "model messages temperature top_p max_tokens seed stop reasoning_effort tools tool_choice response_format".split(
    " ",
  ),
);

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** The body is a here-document, since an argument cannot hold a long prompt. */
function curl(body, needsKey) {
  const words = [
    `curl ${shellWord(urlOf("v1/chat/completions"))}`,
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
    "print(reply.choices[0].message)",
    "",
  ].join("\n");
}

export function showSnippets(body, needsKey) {
  const section = (name, code) =>
    h(
      "section.stack",
      { ariaLabel: name },
      h(
        "header.row",
        h("h3", name),
        copyButton(`Copy as ${name}`, () => code),
      ),
      codeBlock(code),
    );
  openDialog(
    "The request as code",
    section("curl", curl(body, needsKey)),
    section("Python", python(body, needsKey)),
  );
}
