"""Render a request to token ids and parse output ids to a message, for a custom server or training loop."""

import json

import turnwright

model = turnwright.Model("HuggingFaceTB/SmolLM2-135M-Instruct")
weather = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
prompt = model.render(
    {
        "messages": [{"role": "user", "content": "Is it raining in Oslo?"}],
        "tools": [{"type": "function", "function": weather}],
    }
)
print(f"Give the engine {len(prompt.ids)} ids, and stop on {prompt.stop_ids}.")

# Replace these example ids with your engine's output.
sampled = model.encode_output(
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo",}}\n</tool_call>'
)

parser = prompt.parser()
events = [event for token_id in sampled for event in parser.feed([token_id])]
events += parser.finish("stop")
print(json.dumps(turnwright.to_message(events)))
