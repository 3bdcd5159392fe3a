"""The three API protocols: request bodies to `Request`, and events to SSE streams or response bodies.

No I/O.
"""
