"""Classification of the top-level Chat Completions fields as supported, ignored or rejected."""

from typing import Any

from turnwright.protocol.chat_completions.vllm_fields import ENGINE_FIELDS
from turnwright.protocol.json_reader import JsonObjectReader
from turnwright.protocol.options import OUTPUT_LIMIT_FIELDS, SAMPLING_ALIASES, SAMPLING_FIELDS
from turnwright.protocol.thinking import THINKING_FIELDS

SUPPORTED_FIELDS = frozenset(
    {
        *OUTPUT_LIMIT_FIELDS,
        *SAMPLING_FIELDS,
        *THINKING_FIELDS,
        "add_generation_prompt",
        "cache_salt",
        "continue_final_message",
        "include_reasoning",
        "logprobs",
        "messages",
        "n",
        "parallel_tool_calls",
        "prompt_cache_key",
        "response_format",
        "return_token_ids",
        "stop",
        "stream",
        "stream_options",
        "tool_choice",
        "tools",
        "top_logprobs",
    }
)

# Hints for a hosted service, a router or another server. The response is correct without them.
IGNORED_FIELDS = frozenset(
    {
        "add_special_tokens",
        "cache_control",
        "cache_prompt",
        "id_slot",
        "keep_alive",
        "metadata",
        "model",
        "options",
        "prediction",
        "prompt_cache_options",
        "prompt_cache_retention",
        "promptCacheKey",
        "provider",
        "reasoning_format",
        "reasoning_split",
        "request_id",
        "return_progress",
        "safety_identifier",
        "separate_reasoning",
        "service_tier",
        "session_id",
        "skip_special_tokens",
        "spaces_between_special_tokens",
        "store",
        "stream_reasoning",
        "tags",
        "timings_per_token",
        "tool_stream",
        "transforms",
        "usage",
        "user",
        "verbosity",
    }
)

_USE_SCHEMA = "Use `response_format`."
_LEAVE_OUT = "Leave it out."

# For each field: its no-op value, which is accepted, and the fix to suggest for any other value.
REJECTED_FIELDS: dict[str, tuple[Any, str]] = {
    "allowed_token_ids": (None, "Use `logit_bias`."),
    "audio": (None, "Only text output is available."),
    "bad_words": ([], "Use `logit_bias`."),
    "best_of": (1, "Use `n`."),
    "chat_template": (None, "Set it on the server, with --chat-template."),
    "documents": ([], "Put the documents in a message."),
    "echo": (False, _LEAVE_OUT),
    "function_call": (None, "Use `tool_choice`."),
    "functions": ([], "Use `tools`."),
    "grammar": ("", _USE_SCHEMA),
    "guided_grammar": (None, _USE_SCHEMA),
    "include_stop_str_in_output": (False, _LEAVE_OUT),
    "json_schema": (None, _USE_SCHEMA),
    "length_penalty": (1, _LEAVE_OUT),
    "logits_processors": ([], _LEAVE_OUT),
    "logprob_token_ids": ([], "Use `top_logprobs`."),
    "modalities": (["text"], "Only text output is available."),
    "moderation": (None, _LEAVE_OUT),
    "prompt_logprobs": (None, _LEAVE_OUT),
    "truncate_prompt_tokens": (None, "Shorten the messages."),
    "typical_p": (1, _LEAVE_OUT),
    "use_beam_search": (False, _LEAVE_OUT),
    "web_search_options": (None, "Declare a search function in `tools`."),
}

# A chat endpoint may support any field, but the response writer cannot represent the output of these.
UNFORWARDED_FIELDS = frozenset(
    {"audio", "function_call", "functions", "grammar", "modalities", "prompt_logprobs"}
)

KNOWN_FIELDS = (
    SUPPORTED_FIELDS | IGNORED_FIELDS | ENGINE_FIELDS | SAMPLING_ALIASES | frozenset(REJECTED_FIELDS)
)


def reject_unsupported_fields(body: JsonObjectReader) -> None:
    for key, value in body.data.items():
        if key in REJECTED_FIELDS and value is not None and value != REJECTED_FIELDS[key][0]:
            raise body.build_field_error(key, f"is not supported. {REJECTED_FIELDS[key][1]}")
