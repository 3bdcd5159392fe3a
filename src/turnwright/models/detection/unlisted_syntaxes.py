"""The output syntaxes of popular models that have no dedicated family.

With a checkpoint, the syntax is detected from its template. A chat endpoint exposes no template, so these are
hard-coded.
"""

from turnwright.types.syntax import Block, Braced, Call, Json, Keywords, Syntax

_JSON = (Json(),)
_NAMED = '{"name": "{name}", "arguments": '
_THINK = Block("<think>", "</think>")
_MISTRAL_THINK = Block("[THINK]", "[/THINK]")

UNLISTED = (
    # Gemma 4: <|tool_call>call:read{path:<|"|>a.py<|"|>}<tool_call|>
    Syntax(
        reasoning=Block("<|channel>thought\n", "\n<channel|>"),
        call=Call(open="<|tool_call>call:{name}", arguments=(Braced('<|"|>'),), close="<tool_call|>"),
        stops=("<turn|>", "<|tool_response>"),
    ),
    # Devstral and Ministral 3: [TOOL_CALLS]read[ARGS]{"path": "a.py"}
    Syntax(
        reasoning=_MISTRAL_THINK,
        call=Call(open="[TOOL_CALLS]{name}[ARGS]", arguments=_JSON, close=""),
        stops=(),
    ),
    # Mistral Small 3.2 has an id after the name.
    Syntax(
        reasoning=_MISTRAL_THINK,
        call=Call(open="[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]", arguments=_JSON, close=""),
        stops=(),
    ),
    # Mistral Nemo: [TOOL_CALLS][{"name": "read", "arguments": {"path": "a.py"}, "id": "a1b2c3d4e"}]
    Syntax(
        section=Block("[TOOL_CALLS][", "]"),
        call=Call(
            open=_NAMED, arguments=_JSON, close=', "id": "{id}"}', tolerated_closes=("}",), separator=", "
        ),
        stops=(),
    ),
    # Llama 3: <|python_tag|>{"name": "read", "parameters": {"path": "a.py"}}
    Syntax(
        call=Call(open='<|python_tag|>{"name": "{name}", "parameters": ', arguments=_JSON, close="}"),
        stops=("<|eom_id|>", "<|eot_id|>"),
    ),
    # Granite 3: <|tool_call|>[{"name": "read", "arguments": {"path": "a.py"}}]
    Syntax(
        section=Block("<|tool_call|>[", "]"),
        call=Call(open=_NAMED, arguments=_JSON, close="}", separator=", "),
        stops=(),
    ),
    # LFM2: <|tool_call_start|>[read(path="a.py")]<|tool_call_end|>. Llama 4 writes the list alone.
    Syntax(
        reasoning=_THINK,
        section=Block("<|tool_call_start|>[", "]<|tool_call_end|>"),
        call=Call(open="{name}(", arguments=(Keywords(),), close=")", separator=", "),
        stops=(),
    ),
    # DeepSeek V3 and R1 put their arguments in a Markdown code block.
    Syntax(
        reasoning=_THINK,
        section=Block("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
        call=Call(
            open="<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n",
            arguments=(Json("```json\n", "\n```"),),
            close="<｜tool▁call▁end｜>",
            separator="\n",
        ),
        stops=(),
    ),
)
