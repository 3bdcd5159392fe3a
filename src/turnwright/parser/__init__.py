"""Parses a model's output token ids into reasoning, content and tool calls. Start at transitions.py.

    detokenizer.py       token ids to placeholder text, in which each special token is one character
    lexer.py             placeholder text to lexemes
    parser.py            lexemes through transitions.py, to the events of listener.py

A family's markers become regular expressions in these modules:

    patterns.py          regex combinators that also match partial input
    syntax_patterns.py   the patterns of one syntax's markers
    call_layout.py       the differences between delimited calls and calls in a list
    compiled_syntax.py   the above for one model, with a cache
    state_markers.py     the markers of each parser state

The parser delegates to these:

    channels.py          tracks whether text is reasoning or content
    tool_call_header.py  reads the tool name
    arguments/           finds the end of a call's arguments and converts them to JSON, for each format
    recovery/            recognizes malformed and quoted calls, and calls in another family's format
"""
