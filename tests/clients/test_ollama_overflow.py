"""A real Ollama with a 2,048-token context, which would silently truncate a longer prompt. Opt-in."""

import openai
import pytest

from tests.clients.agents import AgentWorkspace, ClaudeCodeDriver
from tests.clients.sessions import KEY, require_program
from tests.clients.test_agents import mock_hosted_service
from tests.clients.test_real_chat_endpoints import TEMPLATE
from tests.support.conversations import make_assistant_message, make_user_message
from tests.support.real_engines import OllamaServer
from tests.support.serving import run_serve_command
from turnwright.launcher.agents import AGENTS
from turnwright.launcher.agents.agent import AgentEndpoint

CONTEXT_LENGTH = 2048


@pytest.fixture(scope="module")
def urls():
    """Yield the URLs of Turnwright and of Ollama."""
    with (
        OllamaServer(template=TEMPLATE, context_length=CONTEXT_LENGTH) as ollama,
        run_serve_command("smol", "--engine", f"chat={ollama.url}") as served,
    ):
        yield served.url, ollama.url


def count_prompt_tokens(url, word_count):
    """Send a task of `word_count` one-token words and a short follow-up, and return `prompt_tokens`."""
    messages = [make_user_message(" the" * word_count), make_assistant_message("OK."), make_user_message()]
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0) as client:
        return client.chat.completions.create(
            model="smol", messages=messages, max_tokens=1
        ).usage.prompt_tokens


def test_history_is_rejected_only_if_ollama_would_truncate_it(urls):
    proxy_url, ollama_url = urls
    assert count_prompt_tokens(ollama_url, CONTEXT_LENGTH) < 100
    with pytest.raises(openai.BadRequestError, match=f"context length is {CONTEXT_LENGTH} tokens") as raised:
        count_prompt_tokens(proxy_url, CONTEXT_LENGTH)
    assert raised.value.code == "context_length_exceeded"
    assert count_prompt_tokens(proxy_url, 1980) > 1980


def test_claude_code_receives_overflow_error(urls, tmp_path):
    agent, workspace = ClaudeCodeDriver(), AgentWorkspace(tmp_path)
    require_program(agent.variable)
    # The agent is told of a larger context, as by default, so only the server can detect the overflow.
    config = AGENTS[agent.name].format_config(AgentEndpoint(urls[0], KEY, "smol", 200_000, 7200))
    workspace.write_files(agent.build_files(config))
    with mock_hosted_service() as (proxy, _):
        variables = {"TURNWRIGHT_API_KEY": KEY, "HTTPS_PROXY": proxy, "NO_PROXY": "127.0.0.1"}
        result = workspace.run(agent, [agent.name, *agent.arguments], variables)
    assert "Prompt is too long" in result.stdout
