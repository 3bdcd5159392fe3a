"""DeepSeek V4's output syntax. In a tag, only `｜DSML｜` is a special token. `string="false"` marks JSON.

    Read it.</think>

    <｜DSML｜tool_calls>
    <｜DSML｜invoke name="read">
    <｜DSML｜parameter name="path" string="true">a.py</｜DSML｜parameter>
    </｜DSML｜invoke>
    </｜DSML｜tool_calls><｜end▁of▁sentence｜>

V3.2 names the section `function_calls`. V4.1 names it `calls`, and has a space before each tag's name.
"""

from turnwright.types.syntax import Block, Call, Syntax, Tagged

_IS_STRING = {"string": "true"} | dict.fromkeys(("number", "boolean", "null", "object", "array"), "false")


def _build_syntax(prefix: str, section: str) -> Syntax:
    parameter = Tagged(
        f'<{prefix}parameter name="{{key}}" string="{{type}}">', f"</{prefix}parameter>\n", _IS_STRING
    )
    return Syntax(
        reasoning=Block("<think>", "</think>"),
        section=Block(f"\n\n<{prefix}{section}>\n", f"\n</{prefix}{section}>"),
        call=Call(
            open=f'<{prefix}invoke name="{{name}}">\n',
            arguments=(parameter,),
            close=f"</{prefix}invoke>",
            separator="\n",
        ),
        stops=("<｜end▁of▁sentence｜>",),
    )


V32_SYNTAX = _build_syntax("｜DSML｜", "function_calls")
V4_SYNTAX = _build_syntax("｜DSML｜", "tool_calls")
V41_SYNTAX = _build_syntax("｜DSML｜ ", "calls")
