"""Run a turn on the embedded engine, or on the engine passed as in `whole_turn.py vllm=URL`."""

import asyncio
import sys

import turnwright


async def main(engine: str | None) -> None:
    model = turnwright.Model("HuggingFaceTB/SmolLM2-135M-Instruct")
    request = {
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "temperature": 0,
        "max_tokens": 32,
    }
    async with model.connect(engine) as connection:
        async for event in connection.run(request):
            match event:
                case turnwright.Content(text):
                    print(text, end="", flush=True)
                case turnwright.Finish(reason, usage):
                    print(f"\n[{reason}, {usage.completion_tokens} tokens]")


asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else None))
