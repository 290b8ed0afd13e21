// A tool loop and a turn after it. Arguments: the model, the protocol, and `buffered` or `streamed`.
import OpenAI from "openai";
import { zodFunction, zodResponseFormat, zodResponsesFunction, zodTextFormat } from "openai/helpers/zod";
import { z } from "zod";

const [model, protocol, mode] = process.argv.slice(2);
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

async function chat() {
  const { completions } = client.chat;
  const options = { model, reasoning_effort: "high", tools: [zodFunction(weather)] };
  const runner = completions.runTools(
    { ...options, stream, messages: [question] },
    { maxChatCompletions: 3 },
  );
  const text = await runner.finalContent();
  const replies = runner.messages.filter(({ role }) => role === "assistant");
  const body = {
    ...options,
    messages: [...runner.messages, followUp],
    response_format: zodResponseFormat(Sky, "sky"),
  };
  const last = await (stream ? completions.stream(body).finalChatCompletion() : completions.parse(body));
  const thoughts = replies.map((reply) => reply.reasoning_content);
  return { thoughts, text, parsed: last.choices[0].message.parsed };
}

async function responses() {
  const options = { model, reasoning: { effort: "high" }, tools: [zodResponsesFunction(weather)] };
  const create = (more) =>
    stream
      ? client.responses.stream({ ...options, ...more }).finalResponse()
      : client.responses.parse({ ...options, ...more });
  const first = await create({ input: [question] });
  const { call_id, parsed_arguments } = first.output.at(-1);
  const result = { type: "function_call_output", call_id, output: weather.function(parsed_arguments) };
  const second = await create({ input: [question, ...first.output, result] });
  const last = await create({
    previous_response_id: second.id,
    input: [followUp],
    text: { format: zodTextFormat(Sky, "sky") },
  });
  const thoughts = [first, second].map(({ output }) => output[0].content[0].text);
  return { thoughts, text: second.output_text, parsed: last.output_parsed };
}

console.log(JSON.stringify(await { chat, responses }[protocol]()));
