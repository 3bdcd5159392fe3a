"""Builds the grammar for the remainder of a turn, and prints it in an engine's dialect.

1. `simplify` reduces a JSON Schema to the `value_types` that a grammar can enforce, within a `budget`.
   `scalars` and `pattern` handle strings and numbers.
2. `build` converts a `spec` and a position in the turn to a rule tree. `tool_calls` adds a tool call's
   markers, and `json_values`, `tagged`, `elements` or `literals` adds its arguments.
3. `xgrammar`, `lark` or `gbnf` prints the tree.
"""
