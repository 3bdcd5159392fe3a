"""Tests of the vendors' SDKs through `turnwright serve`, on real chat endpoints with SmolLM2-135M."""

import json

import anthropic
import openai
import pytest

from tests.support.real_engines import LlamaServer, OllamaServer
from tests.support.serving import run_serve_command

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
# Ollama takes tools only for a model whose template mentions them.
TEMPLATE = (
    "{{ if .Tools }}{{ end }}{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}"
    '{{ range .ToolCalls }}<call>{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}'
    "</call>{{ end }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)


@pytest.fixture(scope="module", params=["llama-server", "ollama"])
def urls(request):
    """Yield the URLs of Turnwright and of the endpoint. Ollama's engine kind is auto-detected."""
    is_ollama = request.param == "ollama"
    with (
        OllamaServer(template=TEMPLATE) if is_ollama else LlamaServer() as endpoint,
        run_serve_command("--engine", endpoint.url if is_ollama else f"chat={endpoint.url}") as served,
    ):
        assert "without token ids" in served.read_process_output()
        assert ("no token route" in served.read_process_output()) == is_ollama
        yield served.url, endpoint.url


def test_each_api_matches_endpoint_content_and_usage(urls):
    direct, proxied = (openai.OpenAI(base_url=f"{url}/v1", api_key="none") for url in reversed(urls))
    request_fields = {"model": "smol", "messages": QUESTION, "temperature": 0, "max_tokens": 5}
    expected = direct.chat.completions.create(**request_fields)
    text, counts = expected.choices[0].message.content, (expected.usage.prompt_tokens, 5)
    assert "capital" in text

    completion = proxied.chat.completions.create(**request_fields)
    assert (completion.choices[0].message.content, completion.choices[0].finish_reason) == (text, "length")
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == counts
    chunks = proxied.chat.completions.create(**request_fields, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    # Codex sets a reasoning effort, which Ollama rejects for a non-reasoning model.
    response = proxied.responses.create(
        model="smol", input=QUESTION, temperature=0, max_output_tokens=5, reasoning={"effort": "low"}
    )
    assert response.output_text == text

    claude = anthropic.Anthropic(base_url=urls[0], api_key="none")
    greedy = {"model": "smol", "messages": QUESTION, "max_tokens": 5, "extra_body": {"temperature": 0}}
    with claude.messages.stream(**greedy) as events:
        for message in (events.get_final_message(), claude.messages.create(**greedy)):
            usage = message.usage
            assert (message.content[0].text, message.stop_reason) == (text, "max_tokens")
            assert (usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens) == counts


def test_text_tool_call_is_extracted_and_accepted_in_history(urls):
    """Use few-shot history, since this small model calls a tool only by imitating earlier turns."""
    claude = anthropic.Anthropic(base_url=urls[0], api_key="none")
    history = []
    for city in ("Oslo", "Rome", "Lima"):
        call = json.dumps({"name": "weather", "arguments": {"city": city}})
        history += [{"role": "user", "content": city}, {"role": "assistant", "content": call}]
    history.append({"role": "user", "content": "Paris"})
    request_fields = {
        "model": "smol",
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
        "extra_body": {"temperature": 0},
    }
    first = claude.messages.create(messages=history, max_tokens=60, **request_fields)
    [use] = first.content
    assert (use.name, use.input, first.stop_reason) == (
        "weather",
        {"city": "Paris"},
        "tool_use",
    )

    outcome = {"type": "tool_result", "tool_use_id": use.id, "content": "Sunny"}
    history += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [outcome]}]
    second = claude.messages.create(messages=history, max_tokens=2, **request_fields)
    assert second.stop_reason == "max_tokens"
    assert second.usage.output_tokens == 2
