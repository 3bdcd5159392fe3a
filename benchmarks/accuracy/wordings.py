"""Candidate tool declaration prompts for chat templates that do not support tools."""

from unittest.mock import patch

from benchmarks.accuracy.arms import BenchmarkContext
from turnwright.models.families import generic
from turnwright.models.loaded_model import LoadedModel

WORDINGS = {
    "brief": (
        "You can call these tools:\n{tools}\n\n"
        "To call a tool, reply with its name and arguments as JSON, in this form:\n{call}"
    ),
    "firm": (
        "You answer requests by calling functions. These are the functions that you can call:\n"
        "<tools>\n{tools}\n</tools>\n\n"
        "If none of them fits the request, say so in words. Otherwise do not answer it yourself: reply with "
        "nothing but the calls, each in exactly this format:\n{call}"
    ),
    "example": (
        "You can call functions. Write each call inside its own <tool_call> tags, and write nothing else. "
        'For example, with a function named "get_time", the request "What time is it in Oslo and in Lima?" '
        "gets this reply:\n"
        '<tool_call>\n{"name": "get_time", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "get_time", "arguments": {"city": "Lima"}}\n</tool_call>\n\n'
        "If no function fits the request, answer in words. These are the functions that you have:\n"
        "<tools>\n{tools}\n</tools>"
    ),
}


def load_model_with_wording(context: BenchmarkContext, name: str) -> LoadedModel:
    with patch.object(generic, "_WORDING", WORDINGS[name]):
        return context.load_model()
