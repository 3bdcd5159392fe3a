"""Synthetic models, on a small vocabulary, for each output syntax that no built-in family has.

They share one template without tool-call support, so history tool calls are rendered from the syntax too.
"""

import json
import re
from functools import cache
from unittest.mock import patch

from tests.support.checkpoints import _get_temp_directory, write_checkpoint
from turnwright import Block, Braced, Call, Family, Json, Keywords, Syntax, template_format
from turnwright.checkpoint import load_checkpoint
from turnwright.models.loaded_model import LoadedModel
from turnwright.parser.compiled_syntax import iter_markers

_JSON = (Json(),)
_NAMED = '{"name": "{name}", "arguments": '
_THINK = Block("<think>", "</think>")


def _build_syntax(section=None, reasoning=_THINK, **fields):
    call_fields = {key: fields.pop(key) for key in Call.__dataclass_fields__ if key in fields}
    call = Call(**{"arguments": _JSON, "close": "}"} | call_fields)
    return Syntax(call=call, section=section, reasoning=reasoning, **{"stops": ("<|im_end|>",)} | fields)


SYNTHETIC_SYNTAXES = {
    # Gemma 4.
    "braced": _build_syntax(
        reasoning=Block("<|channel>thought\n", "\n<channel|>"),
        open="<|tool_call>call:{name}",
        arguments=(Braced('<|"|>'),),
        close="<tool_call|>",
        stops=("<|im_end|>", "<|tool_response>"),
    ),
    # LFM2.5.
    "keywords": _build_syntax(
        Block("<|tool_call_start|>[", "]<|tool_call_end|>"),
        open="{name}(",
        arguments=(Keywords(),),
        close=")",
        separator=", ",
    ),
    # Olmo 3, whose tags are not special tokens.
    "keyword-lines": _build_syntax(
        Block("<function_calls>", "</function_calls>"),
        open="{name}(",
        arguments=(Keywords(),),
        close=")",
        separator="\n",
    ),
    # Mistral Nemo.
    "array": _build_syntax(
        Block("[TOOL_CALLS][", "]"),
        open=_NAMED,
        close=', "id": "{id}"}',
        tolerated_closes=("}",),
        separator=", ",
    ),
    # Nemotron Nano 2.
    "tagged-array": _build_syntax(Block("<TOOLCALL>[", "]</TOOLCALL>"), open=_NAMED, separator=", "),
    # Apertus.
    "keyed-array": _build_syntax(
        Block("<|tools_prefix|>[", "]<|tools_suffix|>"), open='{"{name}": ', separator=", "
    ),
    # MiniMax M1.
    "json-lines": _build_syntax(Block("<tool_calls>\n", "\n</tool_calls>"), open=_NAMED, separator="\n"),
    # Command R+.
    "fenced-array": _build_syntax(
        Block("Action:\n```json\n[\n", "\n]```\n"),
        open='    {\n        "tool_name": "{name}",\n        "parameters": ',
        close="\n    }",
        separator=",\n",
        content_separator="\n",
    ),
    # Command R7B.
    "numbered-array": _build_syntax(
        Block("<|START_ACTION|>[\n", "\n]<|END_ACTION|>"),
        Block("<|START_THINKING|>", "<|END_THINKING|>"),
        content=Block("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
        writes_empty_content=False,
        open='    {"tool_call_id": "{index}", "tool_name": "{name}", "parameters": ',
        separator=",\n",
    ),
    # DeepSeek R1.
    "fenced-json": _build_syntax(
        Block("<|calls_begin|>", "<|calls_end|>"),
        open="<|call_begin|>function<|sep|>{name}\n",
        arguments=(Json("```json\n", "\n```"),),
        close="<|call_end|>",
        separator="\n",
    ),
    # Mistral Small 3.2.
    "id-after-name": _build_syntax(open="[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]", close=""),
    # Solar Open.
    "id-first": _build_syntax(
        Block("<|tool_calls|>", ""),
        Block("<|think|>", "<|end|><|begin|>assistant"),
        content=Block("<|content|>", "<|end|>"),
        writes_empty_content=False,
        content_separator="<|begin|>assistant",
        open="<|tool_call:begin|>{id}<|tool_call:name|>{name}<|tool_call:args|>",
        close="<|tool_call:end|>",
    ),
    # Functionary 3.2, whose prompt ends in the separator.
    "bare-name": _build_syntax(
        content=Block("all\n", ""), content_separator=">>>", open="{name}\n", close="", separator=">>>"
    ),
    # Inkling.
    "name-twice": _build_syntax(
        reasoning=Block("<|content_thinking|>", "<|end_message|><|message_model|>"),
        content=Block("<|content_text|>", "<|end_message|>"),
        writes_empty_content=False,
        content_separator="<|message_model|>",
        open='{name}<|content_invoke_tool_json|>{"name":"{name}","args":',
        close="}<|end_message|>",
        separator="<|message_model|>",
    ),
}
_SPECIAL_TOKEN = re.compile(r'<\|[\w:"]+\|?>|<\w+\|>|\[[A-Z_]+\]|</?think>')
# As in real vocabularies, common words are single tokens, and a token may span two parts of a tool call.
_TOKENS = """
    name arguments parameters function _calls _call _name _id tool call json args assistant Action
    thought run write _file now cmd dry _run timeout path text tags docs make log end old new true
    True build bak copy Ġdry Ġtext Ġpath Ġtags Ġcmd Ġrun Ġwrite Ġtrue Ġbuild Ġbak Ġcopy Ġline Ġmore
    Ġfile Ġthe One Title Saving =' ', ') )] ), () (), =[ [' '] ']) }} }, }] }}] }}, {} {" [{" ": ",
    "} "}} "] Ġ" Ġ{" Ġ[" Ġ' :[ ``` </ >Ċ
"""
_WORDS = r"[ _]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+"
_MERGES = list({(token[:n], token[n]): None for token in _TOKENS.split() for n in range(1, len(token))})
_TEMPLATE = """\
{%- if tools %}<|im_start|>system{{ '\\n' ~ tools | tojson }}<|im_end|>{% endif -%}
{%- for message in messages -%}
  <|im_start|>{{ message.role ~ '\\n' ~ message.content }}<|im_end|>
{%- endfor -%}
{%- if add_generation_prompt -%}
  <|im_start|>assistant{{ '\\n' }}{{ OPEN ~ CLOSE if enable_thinking is false }}
{%- endif -%}
"""


@cache
def _build_checkpoint(name):
    syntax = SYNTHETIC_SYNTAXES[name]
    special_tokens = _SPECIAL_TOKEN.findall(
        " ".join(("<|im_end|> <|im_start|>", *syntax.stops, *iter_markers(syntax)))
    )
    template = _TEMPLATE.replace("OPEN ~ CLOSE", f"'{syntax.reasoning.open}{syntax.reasoning.close}'")
    directory = write_checkpoint(
        _get_temp_directory() / name, template, " ".join(dict.fromkeys(special_tokens)), merges=_MERGES
    )
    path = directory / "tokenizer.json"
    content = json.loads(path.read_text())
    content["model"]["ignore_merges"] = True
    content["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = _WORDS
    path.write_text(json.dumps(content))
    return load_checkpoint(str(directory))


def build_synthetic_model(name, settings):
    family = Family(
        name=name,
        models=name,
        fit=lambda checkpoint, _: template_format(checkpoint, SYNTHETIC_SYNTAXES[name]),
    )
    with patch("turnwright.models.registry.choose_family", return_value=family):
        return LoadedModel(_build_checkpoint(name), settings=settings)
