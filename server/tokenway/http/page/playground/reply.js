// One streamed reply: sends its request, and adds up its chunks.

import { eventsOf, request } from "../lib/api.js";
import { withFields, write } from "../lib/json.js";
import { PROTOCOLS, scoresOf, tokenFields } from "../tokens/protocols.js";

const ALTERNATIVES = 5;

export class Reply {
  reasoning = "";
  content = "";
  calls = [];
  adjusted = [];
  /** The last choice that was sent, which has the finish reason. */
  finish = null;
  usage = null;
  error = null;
  isStopped = false;
  isOver = false;
  tokens = { prompt: null, output: [], scores: [] };
  #abort = new AbortController();

  /** `body` is the request as a Map. */
  constructor(body) {
    this.body = body;
  }

  /** Calls `onChange` after each chunk, and once more when the reply is over. It never throws. */
  async stream(onChange) {
    const body = withFields(this.body, {
      ...tokenFields(this.body.get("top_logprobs") ?? ALTERNATIVES),
      // Some engines are slower with logprobs, so the user can refuse them.
      ...(this.body.get("logprobs") === false && { logprobs: false, top_logprobs: undefined }),
      stream: true,
      stream_options: { include_usage: true },
    });
    const start = performance.now();
    const elapsed = () => (performance.now() - start) / 1000;
    try {
      const { signal } = this.#abort;
      const response = await request(PROTOCOLS.chat.path, { body: write(body), signal });
      this.adjusted = response.headers.get("x-tokenway-adjusted")?.split(/,\s*/) ?? [];
      for await (const chunk of eventsOf(response)) {
        this.#add(chunk);
        if (this.tokens.output.length) this.firstTokenSeconds ??= elapsed();
        onChange();
      }
    } catch (error) {
      if (!this.isStopped) this.error = error;
    }
    this.seconds = elapsed();
    this.isOver = true;
    onChange();
  }

  stop() {
    this.isStopped = true;
    this.#abort.abort();
  }

  #add({ choices: [choice], prompt_token_ids, usage }) {
    this.tokens.prompt ??= prompt_token_ids;
    this.usage = usage ?? this.usage;
    this.tokens.cached = this.usage?.prompt_tokens_details.cached_tokens;
    if (!choice) return;
    this.reasoning += choice.delta.reasoning_content ?? "";
    this.content += choice.delta.content ?? "";
    for (const { index, id, function: called, custom } of choice.delta.tool_calls ?? []) {
      const { name, arguments: text, input } = called ?? custom;
      this.calls[index] ??= { id, name, isCustom: !called, text: "" };
      this.calls[index].text += text ?? input ?? "";
    }
    for (const id of choice.token_ids ?? []) this.tokens.output.push(id);
    for (const score of scoresOf(choice.logprobs)) this.tokens.scores.push(score);
    if (choice.finish_reason) {
      this.finish = choice;
      this.tokens.forced = choice.forced_token_indices;
    }
  }

  /** As the history has it, or null if the model wrote nothing. */
  get message() {
    if (!this.content && !this.reasoning && !this.calls.length) return null;
    const calls = this.calls.map(({ id, name, isCustom, text }) =>
      isCustom
        ? { id, type: "custom", custom: { name, input: text } }
        : { id, type: "function", function: { name, arguments: text } },
    );
    return {
      role: "assistant",
      content: this.content,
      reasoning_content: this.reasoning || undefined,
      tool_calls: calls.length ? calls : undefined,
    };
  }
}
