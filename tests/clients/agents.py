"""How to run each real agent in a test, and what a scripted model writes for it.

Each gets a throwaway home directory and none of this process's variables, and has its telemetry,
updates and downloads turned off.
"""

import json
import os
import subprocess
from pathlib import Path

from tests.clients.sessions import read_documented_snippet, require_program

TASK = "Correct the spelling in note.txt."
PATCH = "*** Begin Patch\n*** Update File: note.txt\n@@\n-helo wrld\n+hello world\n*** End Patch\n"
LONG_TEXT = "line\n" * 600
USER_INSTRUCTION = "Always mention zebra-41."


class AgentWorkspace:
    def __init__(self, directory):
        self.home = directory / "home"
        self.project = directory / "project"
        self.project.mkdir()
        self.note = self.project / "note.txt"
        self.note.write_text("helo wrld\n")
        self._bin = directory / "bin"
        self._bin.mkdir()

    def write_files(self, files):
        """Write `files`, a mapping from a path under the home directory to its text."""
        for name, text in files.items():
            (self.home / name).parent.mkdir(parents=True, exist_ok=True)
            (self.home / name).write_text(text)

    def run(self, agent, command, variables):
        (self._bin / agent.name).symlink_to(Path(require_program(agent.variable)).absolute())
        environment = {"HOME": str(self.home), "PATH": f"{self._bin}:{os.environ['PATH']}", "LANG": "C.UTF-8"}
        return subprocess.run(
            command,
            cwd=self.project,
            env=environment | agent.offline_variables | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=180,
        )


class ClaudeCodeDriver:
    name, variable = "claude", "TURNWRIGHT_TEST_CLAUDE_CODE"
    arguments = ("-p", TASK, "--permission-mode", "acceptEdits")
    marker = "old_string"  # in the prompts that declare the agent's tools, and in no other
    instructions_path = ".claude/CLAUDE.md"
    offline_variables = dict.fromkeys(
        (
            "DISABLE_TELEMETRY",
            "DISABLE_ERROR_REPORTING",
            "DISABLE_AUTOUPDATER",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
        ),
        "1",
    )

    def build_files(self, config):
        return {".claude/settings.json": config}

    def build_hosted_config(self, url):
        variables = {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": "hosted-key",
            "ANTHROPIC_MODEL": "hosted",
        }
        bedrock = {"ANTHROPIC_BEDROCK_BASE_URL": url, "CLAUDE_CODE_USE_BEDROCK": "1"}
        # Without this, it would look for AWS credentials.
        bedrock["CLAUDE_CODE_SKIP_BEDROCK_AUTH"] = "1"
        return json.dumps({"env": variables | bedrock, "apiKeyHelper": "echo hosted-key"})

    def build_steps(self, workspace):
        edit = {"file_path": str(workspace.note), "old_string": "helo wrld", "new_string": "hello world"}
        return [[("Read", {"file_path": str(workspace.note)})], [("Edit", edit)]]

    def build_long_call(self, workspace):
        return "Write", {"file_path": str(workspace.project / "new.txt"), "content": LONG_TEXT}


class CodexDriver:
    name, variable = "codex", "TURNWRIGHT_TEST_CODEX"
    arguments = ("exec", "--strict-config", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK)
    marker = "exec_command"
    instructions_path = ".codex/AGENTS.md"
    offline_variables = dict.fromkeys(())
    offline_config = """
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features = {apps = false, plugins = false, daemon_auto_start = false, daemon_updates = false}
"""

    def build_files(self, config):
        return {".codex/config.toml": self.offline_config + config}

    def build_hosted_config(self, url):
        provider = f'{{name = "Hosted", base_url = "{url}/v1", env_key = "OPENAI_API_KEY"}}'
        return f'model = "hosted"\nmodel_provider = "hosted"\nmodel_providers.hosted = {provider}\n'

    def build_steps(self, workspace):
        return [[("exec_command", {"cmd": "cat note.txt"})], [self.build_edit(PATCH)]]

    def build_edit(self, patch):
        return "exec_command", {"cmd": f"apply_patch <<'EOF'\n{patch}EOF\n"}

    def build_long_call(self, workspace):
        return "exec_command", {"cmd": f"cat > new.txt <<'EOF'\n{LONG_TEXT}EOF\n"}


class CodexCatalogDriver(CodexDriver):
    # A `-c` after the subcommand must not discard those that `launch` puts before it.
    arguments = (*CodexDriver.arguments, "-c", 'model_reasoning_summary="none"')

    def build_files(self, config):
        files = super().build_files(f'model_catalog_json = "models.json"\n{config}')
        return files | {".codex/models.json": read_documented_snippet("Notes on each agent", "")}

    def build_edit(self, patch):
        return "apply_patch", {"input": patch}


class HermesDriver:
    name, variable = "hermes", "TURNWRIGHT_TEST_HERMES"
    arguments = ("--oneshot", TASK)
    marker = "read_file"
    instructions_path = ".hermes/SOUL.md"
    offline_variables = dict.fromkeys(())
    offline_config = """
model_catalog: {enabled: false}
security: {tirith_enabled: false, allow_lazy_installs: false}
"""

    def build_files(self, config):
        # Hermes downloads a list of models unless it has a fresh copy.
        cache = {".hermes/models_dev_cache.json": '{"none": {}}'}
        return {".hermes/config.yaml": config + self.offline_config} | cache

    def build_hosted_config(self, url):
        return f"model: {{provider: custom, base_url: '{url}/v1', api_key: hosted-key, default: hosted}}"

    def build_steps(self, workspace):
        edit = {"mode": "replace", "path": "note.txt", "old_string": "helo wrld", "new_string": "hello world"}
        return [[("read_file", {"path": "note.txt"})], [("patch", edit)]]

    def build_long_call(self, workspace):
        return "write_file", {"path": "new.txt", "content": LONG_TEXT}


class OpenCodeDriver:
    name, variable = "opencode", "TURNWRIGHT_TEST_OPENCODE"
    arguments = ("run", TASK)
    marker = "oldString"
    instructions_path = ".config/opencode/AGENTS.md"
    offline_variables = {
        f"OPENCODE_DISABLE_{name}": "1"
        for name in ("AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "MODELS_FETCH", "PROJECT_CONFIG")
    } | {"npm_config_offline": "true"}

    def build_files(self, config):
        return {".config/opencode/opencode.json": config}

    def build_hosted_config(self, url):
        options = {"baseURL": f"{url}/v1", "apiKey": "hosted-key"}
        provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"m": {}}}
        config = {"model": "hosted/m", "small_model": "hosted/m", "agent": {"build": {"model": "hosted/m"}}}
        schema = {"$schema": "https://opencode.ai/config.json"}  # OpenCode adds it to a file that has none
        return json.dumps(schema | config | {"provider": {"hosted": provider}})

    def build_steps(self, workspace):
        edit = {"filePath": str(workspace.note), "oldString": "helo wrld", "newString": "hello world"}
        return [[("read", {"filePath": str(workspace.note)})], [("edit", edit)]]

    def build_long_call(self, workspace):
        return "write", {"filePath": str(workspace.project / "new.txt"), "content": LONG_TEXT}


class PiDriver:
    name, variable = "pi", "TURNWRIGHT_TEST_PI"
    arguments = ("-p", TASK)
    marker = "oldText"
    instructions_path = ".pi/agent/AGENTS.md"
    offline_variables = dict.fromkeys(("PI_OFFLINE", "PI_SKIP_VERSION_CHECK"), "1") | {"PI_TELEMETRY": "0"}

    def build_files(self, config):
        [(name, provider)] = json.loads(config)["providers"].items()
        settings = {"defaultProvider": name, "defaultModel": provider["models"][0]["id"]}
        return {".pi/agent/models.json": config, ".pi/agent/settings.json": json.dumps(settings)}

    def build_hosted_config(self, url):
        provider = {"baseUrl": f"{url}/v1", "apiKey": "hosted-key", "api": "openai-completions"}
        return json.dumps({"providers": {"turnwright": provider | {"models": [{"id": "mimo-v2.6"}]}}})

    def build_steps(self, workspace):
        edit = {"path": "note.txt", "edits": [{"oldText": "helo wrld", "newText": "hello world"}]}
        return [[("read", {"path": "note.txt"})], [("edit", edit)]]

    def build_long_call(self, workspace):
        return "write", {"path": "new.txt", "content": LONG_TEXT}
