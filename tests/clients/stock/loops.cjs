// A tool loop in each of the AI SDK's providers. It speaks as loops.py does.
const { createInterface } = require("node:readline");
const { createAnthropic } = require("@ai-sdk/anthropic");
const { createOpenAI } = require("@ai-sdk/openai");
const { createOpenAICompatible } = require("@ai-sdk/openai-compatible");
const { generateText, stepCountIs, streamText, tool } = require("ai");
const { z } = require("zod");

const MODEL = "mimo-v2.6";
const weather = tool({ inputSchema: z.object({ city: z.string() }), execute: async () => "sunny" });
const providers = {
  "openai-responses": (settings) => createOpenAI(settings)(MODEL),
  "openai-chat": (settings) => createOpenAI(settings).chat(MODEL),
  compatible: (settings) => createOpenAICompatible({ name: "turnwright", ...settings })(MODEL),
  anthropic: (settings) => createAnthropic(settings)(MODEL),
};
const loops = Object.entries(providers).flatMap(([name, provider]) => [
  [name, provider, generateText],
  [`${name}-streamed`, provider, streamText],
]);

async function answer(baseURL, [name, provider, run]) {
  try {
    const model = provider({ baseURL, apiKey: "my-key" });
    const result = await run({ model, prompt: `Weather in [${name}]?`, tools: { weather }, stopWhen: stepCountIs(3) });
    return [name, await result.text];
  } catch (error) {
    return [name, String(error)];
  }
}

async function main() {
  const report = (value) => process.stdout.write(`${JSON.stringify(value)}\n`);
  report(loops.map(([name]) => name));
  for await (const url of createInterface({ input: process.stdin })) {
    report(Object.fromEntries(await Promise.all(loops.map((loop) => answer(url, loop)))));
  }
}

globalThis.AI_SDK_LOG_WARNINGS = false;
main();
