// A tool loop and a turn after it. Arguments: the model, the loop, and `buffered` or `streamed`.
import OpenAI from "openai";
import {
  zodFunction,
  zodResponseFormat,
  zodResponsesFunction,
  zodTextFormat,
} from "openai/helpers/zod";
import { z } from "zod";

const [model, loop, mode] = process.argv.slice(2);
const stream = mode === "streamed";
const client = new OpenAI({ maxRetries: 0 });
const weather = {
  name: "get_weather",
  description: "Get the weather.",
  parameters: z.object({ city: z.string().min(1), days: z.number().int().nullish() }),
  function: ({ city }) => `Sleet in ${city}`,
};
const Sky = z.object({ sky: z.enum(["sleet", "sun"]) });
const question = { role: "user", content: "Weather in Paris?" };
const followUp = { role: "user", content: "As JSON?" };

const chatOptions = { model, reasoning_effort: "high", tools: [zodFunction(weather)] };

async function chatReply(more) {
  const body = { ...chatOptions, ...more };
  if (!stream) return (await client.chat.completions.parse(body)).choices[0].message;
  // Of a field that it does not know, the helper keeps only the last piece.
  let reasoning = "";
  const message = await client.chat.completions
    .stream(body)
    .on("chunk", (chunk) => (reasoning += chunk.choices[0]?.delta.reasoning ?? ""))
    .finalMessage();
  return { ...message, reasoning, reasoning_content: reasoning };
}

async function chatFollowUp(history) {
  const format = zodResponseFormat(Sky, "sky");
  return (await chatReply({ messages: [...history, followUp], response_format: format })).parsed;
}

async function chat() {
  const first = await chatReply({ messages: [question] });
  const [call] = first.tool_calls;
  const content = weather.function(call.function.parsed_arguments);
  const messages = [question, first, { role: "tool", tool_call_id: call.id, content }];
  const second = await chatReply({ messages });
  const thoughts = [first.reasoning, second.reasoning];
  return { thoughts, text: second.content, parsed: await chatFollowUp([...messages, second]) };
}

async function runTools() {
  const body = { ...chatOptions, stream, messages: [question] };
  const runner = client.chat.completions.runTools(body, { maxChatCompletions: 3 });
  return { text: await runner.finalContent(), parsed: await chatFollowUp(runner.messages) };
}

async function responses() {
  const options = { model, reasoning: { effort: "high" }, tools: [zodResponsesFunction(weather)] };
  const create = (more) =>
    stream
      ? client.responses.stream({ ...options, ...more }).finalResponse()
      : client.responses.parse({ ...options, ...more });
  const first = await create({ input: [question] });
  const { call_id, parsed_arguments } = first.output.at(-1);
  const output = weather.function(parsed_arguments);
  const result = { type: "function_call_output", call_id, output };
  const second = await create({ input: [question, ...first.output, result] });
  const last = await create({
    previous_response_id: second.id,
    input: [followUp],
    text: { format: zodTextFormat(Sky, "sky") },
  });
  const thoughts = [first, second].map(({ output }) => output[0].content[0].text);
  return { thoughts, text: second.output_text, parsed: last.output_parsed };
}

console.log(JSON.stringify(await { chat, runTools, responses }[loop]()));
