"""The output syntax of the K2 models. The tool name occurs only in the tool-call id.

    Look it up.</think><|tool_calls_section_begin|><|tool_call_begin|>functions.read:0
    <|tool_call_argument_begin|>{"path": "a.py"}<|tool_call_end|><|tool_calls_section_end|><|im_end|>

The line break is only for readability.
"""

from turnwright.types.syntax import Block, Call, Json, Syntax

SYNTAX = Syntax(
    reasoning=Block("<think>", "</think>"),
    section=Block(
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        # The singular form is not a special token: the model generates it as text around valid tool calls.
        tolerated_opens=("<|tool_call_section_begin|>",),
        tolerated_closes=("<|tool_call_section_end|>",),
    ),
    call=Call(
        open="<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>",
        arguments=(Json(),),
        close="<|tool_call_end|>",
        # An id may be missing its prefix or its index (sglang #25358). One without both, such as `call00003`,
        # names no tool, so it is a fault and is resumed.
        tolerated_opens=(
            "<|tool_call_begin|>{name}:{index}<|tool_call_argument_begin|>",
            "<|tool_call_begin|>functions.{name}<|tool_call_argument_begin|>",
        ),
        index_counts_history=True,
    ),
    stops=("<|im_end|>", "[EOS]"),
)
