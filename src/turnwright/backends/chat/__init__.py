"""Chat mode: the backend for any Chat Completions endpoint, and its client."""
