// A tool loop and a second turn with the Vercel AI SDK, on its defaults. Arguments: its folder, provider, URL, key.
import { createRequire } from "node:module";

const [folder, provider, baseURL, apiKey] = process.argv.slice(2);
const require = createRequire(`${folder}/`);
const { generateText, stepCountIs, streamText, tool } = require("ai");
const { z } = require("zod");

const settings = { baseURL, apiKey };
const model = {
  responses: () => require("@ai-sdk/openai").createOpenAI(settings)("layer1"),
  chat: () => require("@ai-sdk/openai").createOpenAI(settings).chat("layer1"),
  messages: () => require("@ai-sdk/anthropic").createAnthropic(settings)("layer1"),
}[provider]();
const weather = tool({ inputSchema: z.object({ city: z.string() }), execute: ({ city }) => `4 in ${city}` });
const messages = [{ role: "user", content: "Weather?" }];

const result = streamText({ model, messages, tools: { weather }, stopWhen: stepCountIs(3) });
for await (const part of result.fullStream) if (part.type === "error") throw part.error;
messages.push(...(await result.response).messages, { role: "user", content: "Thanks." });
await generateText({ model, messages, tools: { weather } });
process.stdout.write(await result.text);
