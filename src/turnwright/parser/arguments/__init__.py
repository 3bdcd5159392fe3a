"""Reads a tool call's arguments as they are generated, and decides what to stream, repair or regenerate.

Each format has one package or module: `json`, `tagged`, `elements` and `literals`. All of them produce JSON
for `JsonReader`. `tagged` and `elements` do so through `json_builder` and `value_conversion`. The result (see
`results`) is valid JSON, or an error with a resume offset.
"""
