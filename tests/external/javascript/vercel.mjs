// A tool loop and a turn after it. Arguments: the model, `buffered` or `streamed`,
// and the provider's options as JSON.
import { openai } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [name, mode, providerOptions] = process.argv.slice(2);
let references = 0;
const send = globalThis.fetch;
globalThis.fetch = (url, request) => {
  const { input } = JSON.parse(request.body);
  references += input.filter((item) => item.type === "item_reference").length;
  return send(url, request);
};

const options = {
  model: openai(name),
  maxRetries: 0,
  stopWhen: stepCountIs(3),
  providerOptions: { openai: JSON.parse(providerOptions) },
  tools: {
    get_weather: tool({
      description: "Get the weather.",
      inputSchema: z.object({ city: z.string().min(1), days: z.number().int().optional() }),
      execute: async ({ city }) => `Sleet in ${city}`,
    }),
  },
};

async function turn(more) {
  const onError = ({ error }) => {
    console.error(error);
    process.exit(1);
  };
  const all = { ...options, ...more };
  return mode === "streamed" ? streamText({ ...all, onError }) : await generateText(all);
}

const question = { role: "user", content: "Weather in Paris?" };
const first = await turn({ instructions: "Be brief.", messages: [question] });
const steps = await first.steps;
const second = await turn({
  instructions: "Be brief.",
  messages: [question, ...(await first.responseMessages), { role: "user", content: "As JSON?" }],
  output: Output.object({ schema: z.object({ sky: z.enum(["sleet", "sun"]) }) }),
});
console.log(
  JSON.stringify({
    references,
    thoughts: steps.map((step) => step.reasoningText),
    warnings: steps.flatMap((step) => step.warnings),
    text: await first.text,
    parsed: await second.output,
  }),
);
