"""Token mode: the backend that renders the prompt, and a client for each engine's token API."""
