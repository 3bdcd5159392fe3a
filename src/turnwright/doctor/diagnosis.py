"""Attribution of an endpoint's failures to root causes, and the commands that fix them."""

import re
import shlex
from urllib.parse import urlsplit

from msgspec.structs import replace

from turnwright.checkpoint import HUB_ID
from turnwright.doctor.client import KEY_VARIABLE
from turnwright.doctor.findings import Finding, SuggestedCommands
from turnwright.doctor.markup import CALL_TAG, THINK_TAG
from turnwright.doctor.parser_names import (
    FIXED_DIRECTORY,
    REASONING_PARSER,
    TOOL_PARSER,
    ModelParsers,
    find_model_parsers,
)
from turnwright.doctor.probe_run import ProbeRun
from turnwright.doctor.probes import baseline, prompts
from turnwright.doctor.remedies import Remediation, get_remediation

# Prefixes of the checks that fail whenever the endpoint cannot return a tool call.
NEED_A_TOOL_PARSER = (
    "brittle-parse.",
    "unknown-tool.",
    "tool-choice.required",
    "tool-choice.named",
    "messages-api.tool-use",
    "responses-api.function-call",
)
_NEED_A_REASONING_PARSER = ("reasoning-state.", "marker-leak.", "response-format.")

# By engine: the command up to the model, the flag for the model's alias, and the flags that enable parsers.
_ENGINE_COMMANDS = {
    "vllm": (
        "vllm serve",
        "--served-model-name",
        ("--enable-auto-tool-choice", f"--tool-call-parser {TOOL_PARSER}"),
    ),
    "sglang": (
        "python -m sglang.launch_server --model-path",
        "--served-model-name",
        (f"--tool-call-parser {TOOL_PARSER}",),
    ),
    "llamacpp": ("llama-server -m", "--alias", ()),
}
# Flags that an engine names in its errors. They identify an engine behind a gateway.
_ENGINE_BY_FLAG = {"--enable-auto-tool-choice": "vllm", "--jinja": "llamacpp"}
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_TURNWRIGHT_PORT = 8000
_MAX_ARGUMENT_LENGTH = 300


def diagnose_failures(
    findings: list[Finding], reported_ids: set[str], run: ProbeRun
) -> tuple[list[Finding], SuggestedCommands | None]:
    """Return the `findings` in `reported_ids`, each failure with its root cause, and the commands to run.

    The other findings are only evidence for the attribution.
    """
    failures = {finding.id: finding for finding in findings if finding.status == "fail"}
    engine = _identify_engine(run, failures)
    model_names = (run.vendor.name if run.vendor else "", run.model_source, run.model)
    model = find_model_parsers(
        model_names,
        "\n".join(response.content for response in run.responses if "tools" in response.body),
        any(response.has_reasoning for response in run.responses),
    )
    remediations = {
        check_id: get_remediation(_find_root_cause(finding, failures, run))
        for check_id, finding in failures.items()
        if check_id in reported_ids
    }
    diagnosed = [
        replace(
            finding,
            cause=remediation.cause,
            fix=remediation.format_fix(engine, model),
            turnwright=remediation.turnwright,
        )
        if (remediation := remediations.get(finding.id))
        else finding
        for finding in findings
        if finding.id in reported_ids
    ]
    if not remediations or baseline.GARBAGE_OUTPUT.id in failures or engine == "turnwright":
        return diagnosed, None
    engine_command = _build_engine_command(engine, model, list(remediations.values()), run)
    fix_command = f"turnwright doctor {_quote_argument(run.model_source)} --fix {FIXED_DIRECTORY}"
    return diagnosed, SuggestedCommands(
        template=fix_command if f" {FIXED_DIRECTORY}/" in engine_command else "",
        engine=engine_command,
        serve=_build_serve_command(engine, run),
    )


def _identify_engine(run: ProbeRun, failures: dict[str, Finding]) -> str:
    engine = run.engine.removesuffix("-frontend-rs")
    rejection = failures.get(baseline.TOOLS_ACCEPTED.id)
    if engine in _ENGINE_COMMANDS or not rejection:
        return engine
    return next((name for flag, name in _ENGINE_BY_FLAG.items() if flag in rejection.evidence), engine)


def _find_root_cause(finding: Finding, failures: dict[str, Finding], run: ProbeRun) -> str:
    """Return the key in remedies.toml that explains `finding`, given all `failures` of `run`."""
    # A forced tool call may be parsed although no parser runs, because a grammar produces it.
    parses_calls = any(response.calls and "tool_choice" not in response.body for response in run.responses)
    needs_tool_parser = finding.id.startswith(NEED_A_TOOL_PARSER) or (
        finding.kind == "marker-leak" and CALL_TAG.search(finding.summary)
    )
    if not parses_calls:
        if baseline.TOOLS_DECLARED.id in failures and needs_tool_parser:
            return baseline.TOOLS_DECLARED.id
        drops_calls = prompts.HISTORY_TOOL_CALLS.id
        if drops_calls in failures and (needs_tool_parser or finding.id == drops_calls):
            has_unparsed_call = any(check_id.startswith(NEED_A_TOOL_PARSER) for check_id in failures)
            return "brittle-parse.template-drops-calls" if has_unparsed_call else drops_calls
        if "brittle-parse.call-as-text" in failures and needs_tool_parser:
            return "brittle-parse.no-parser"
    if (
        finding.id.startswith(_NEED_A_REASONING_PARSER)
        and THINK_TAG.search(finding.evidence)
        and not any(response.reasoning.strip() for response in run.responses)
    ):
        return "reasoning-state.no-parser"
    return finding.id


def _quote_argument(text: str) -> str:
    """Return the endpoint's `text` as one shell word, or the placeholder MODEL if it cannot be one.

    Quoting does not prevent a leading hyphen from being parsed as a flag.
    """
    is_usable = 0 < len(text) <= _MAX_ARGUMENT_LENGTH and text.isprintable() and not re.match("[-@]", text)
    return shlex.quote(text) if is_usable else "MODEL"


def _build_engine_command(
    engine: str, model: ModelParsers, remediations: list[Remediation], run: ProbeRun
) -> str:
    """Return the command that starts `engine` with the flags of `remediations`, or "" if they have none."""
    flags = [flag for remediation in remediations for flag in remediation.list_flags(engine, model)]
    if not flags:
        return ""
    program, alias_flag, tool_flags = _ENGINE_COMMANDS[engine]
    words = [program, _quote_argument(run.model_source)]
    if run.model != run.model_source:
        words += [alias_flag, _quote_argument(run.model)]
    url = urlsplit(run.client.api)
    if url.hostname in _LOOPBACK_HOSTS and url.port:
        words += ["--host", url.hostname, "--port", str(url.port)]
    if engine in model.parsers:
        # Include the parsers that already run, so that the command is complete.
        parser_flags = (*tool_flags, f"--reasoning-parser {REASONING_PARSER}")
        flags[:0] = filter(None, (model.fill_flag(flag, engine) for flag in parser_flags))
    return " ".join([*words, *dict.fromkeys(flags)])


def _build_serve_command(engine: str, run: ProbeRun) -> str:
    words = [f'TURNWRIGHT_ENGINE_API_KEY="${KEY_VARIABLE}"'] if run.client.has_key else []
    words.append("turnwright serve")
    # Without MODEL, the server asks the engine, and also resolves paths on another machine.
    if engine in _ENGINE_COMMANDS and HUB_ID.fullmatch(run.model_source):
        words.append(_quote_argument(run.model_source))
    # A gateway may not forward the token routes. Without a kind, the server detects that.
    kind = f"{engine}=" if engine in _ENGINE_COMMANDS and run.engine.startswith(engine) else ""
    words += ["--engine", shlex.quote(kind + run.client.root)]
    if urlsplit(run.client.api).port == _TURNWRIGHT_PORT:
        words += ["--port", str(_TURNWRIGHT_PORT + 1)]
    return " ".join(words)
