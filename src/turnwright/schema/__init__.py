"""JSON Schema support for argument readers and grammars.

`checking` is the entry point. It enforces the limits, rewrites a client's schema to `normal_form`, and
creates the root `SchemaNode` (see `nodes`). `validators` wraps the validation library.
"""
