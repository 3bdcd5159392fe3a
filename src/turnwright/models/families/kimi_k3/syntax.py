"""K3's output syntax. Only `<|...|>` tokens are special tokens: tag names and attributes are ordinary text.

    Look it up.<|close|>think<|sep|><|open|>response<|sep|><|close|>response<|sep|>
    <|open|>tools<|sep|><|open|>call tool="read" index="1"<|sep|>
    <|open|>argument key="path" type="string"<|sep|>a.py<|close|>argument<|sep|>
    <|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|><|end_of_msg|>

The line breaks are only for readability.
"""

from turnwright.types.syntax import Block, Call, Json, Syntax, Tagged

ATTRIBUTE_ESCAPES = (("&", "&amp;"), ('"', "&quot;"))

SYNTAX = Syntax(
    reasoning=Block(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        # After tool results, the model may omit the separator (sglang #32567).
        tolerated_closes=("<|close|>think<|open|>response<|sep|>",),
    ),
    content=Block("<|open|>response<|sep|>", "<|close|>response<|sep|>"),
    section=Block("<|open|>tools<|sep|>", "<|close|>tools<|sep|>"),
    call=Call(
        open='<|open|>call tool="{name}" index="{index}"<|sep|>',
        arguments=(
            Tagged(
                '<|open|>argument key="{key}" type="{type}"<|sep|>',
                "<|close|>argument<|sep|>",
                type_words={
                    word: word for word in ("string", "number", "boolean", "null", "object", "array")
                },
            ),
            Json('<|open|>json type="object"<|sep|>', "<|close|>json<|sep|>"),
        ),
        close="<|close|>call<|sep|>",
        # The index is redundant with the order of the tool calls.
        tolerated_opens=('<|open|>call tool="{name}"<|sep|>',),
        escapes=ATTRIBUTE_ESCAPES,
        first_index=1,
    ),
    end="<|close|>message<|sep|>",
    stops=("<|end_of_msg|>",),
)
