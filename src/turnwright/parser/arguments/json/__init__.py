"""The JSON argument format.

`scanner` finds where the arguments end, and `reader` reads them. While text arrives, `stream_validator`
releases what can no longer change. At the end, `validation` checks the complete text, after any unambiguous
`syntax_repair` and `normalization`.
"""
